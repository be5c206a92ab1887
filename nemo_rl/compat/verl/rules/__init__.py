"""The rules for verl's keys whose meaning differs from ours. `compat/rules.py` says what a rule is."""

from nemo_rl.compat.rule_packages import lookup_in
from nemo_rl.compat.verl.rules import batches, correction, distillation, objective, optimizer, programs, user_files

__getattr__ = lookup_in(programs, batches, optimizer, objective, correction, distillation, user_files)
