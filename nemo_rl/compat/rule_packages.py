"""Looking up a rule in a library's `rules` package, since a table names a rule without its module."""

from collections.abc import Callable
from types import ModuleType
from typing import Any


def lookup_in(*modules: ModuleType) -> Callable[[str], Any]:
    """Return a `__getattr__` for a package, which finds the functions that these modules of it define.

    No module may have the name of a rule, because the package would then answer with the module.
    """

    def find(name: str) -> Any:
        for module in modules:
            rule = getattr(module, name, None)
            if getattr(rule, "__module__", None) == module.__name__:
                return rule
        raise AttributeError(name)

    return find
