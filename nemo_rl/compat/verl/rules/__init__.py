"""The rules for verl's keys whose meaning differs from ours. `compat/rules.py` says what a rule is.

A table names a rule without its module, so this package answers for the functions of all its modules.
"""

from typing import Any

from nemo_rl.compat.verl.rules import batches, correction, distillation, objective, optimizer, programs, user_files

_MODULES = (programs, batches, optimizer, objective, correction, distillation, user_files)


def __getattr__(name: str) -> Any:
    for module in _MODULES:
        rule = getattr(module, name, None)
        if getattr(rule, "__module__", None) == module.__name__:
            return rule
    raise AttributeError(name)
