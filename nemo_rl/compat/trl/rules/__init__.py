"""The rules for TRL's keys whose meaning differs from ours. `compat/rules.py` says what a rule is."""

from nemo_rl.compat.rule_packages import lookup_in
from nemo_rl.compat.trl.rules import (
    batches,
    lengths,
    models,
    objective,
    optimizer,
    programs,
    records,
    reward_functions,
    rows,
)

__getattr__ = lookup_in(programs, models, rows, lengths, batches, optimizer, records, objective, reward_functions)
