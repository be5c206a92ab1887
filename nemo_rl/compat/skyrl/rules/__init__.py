"""The rules for SkyRL's keys whose meaning differs from ours. `compat/rules.py` says what a rule is."""

from nemo_rl.compat.rule_packages import lookup_in
from nemo_rl.compat.skyrl.rules import batches, launch, objective, releases, sampling

__getattr__ = lookup_in(releases, launch, batches, sampling, objective)
