"""Which of a config's values were written as `${...}`, and which environment variables each of them reads."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.resolvers import oc

from nemo_rl.config.masking import add_mask

# The way from the top of a config to a value. It is no dotted key, as a user's own names may hold dots.
KeyPath = tuple[str, ...]


class Expression(NamedTuple):
    text: str  # as the user wrote it
    variables: tuple[str, ...]  # that it reads, itself or through other keys


Expressions = dict[KeyPath, Expression]

_variables_read: ContextVar[list[str] | None] = ContextVar("variables_read", default=None)


def find_expressions(node: DictConfig | ListConfig, path: KeyPath = ()) -> Expressions:
    """Resolve each `${...}` in a tree on its own, and note the variables that it reads on the way."""
    found: Expressions = {}
    written: Any = OmegaConf.to_container(node)
    children: Any = node
    for key, value in written.items() if isinstance(written, dict) else enumerate(written):
        if isinstance(value, dict | list):
            found |= find_expressions(children[key], (*path, str(key)))
        elif OmegaConf.is_interpolation(node, key):
            with _watching_variables() as variables:
                if OmegaConf.is_config(resolved := children[key]):
                    OmegaConf.to_container(resolved, resolve=True)
            found[(*path, str(key))] = Expression(value, tuple(dict.fromkeys(variables)))
    return found


def expression_at(expressions: Expressions, path: KeyPath) -> Expression | None:
    """Return the expression that gave the value at `path`, or the list or section that holds it."""
    for length in range(1, len(path) + 1):
        if path[:length] in expressions:
            return expressions[path[:length]]
    return None


def escaped(text: str) -> str:
    """Return text in the form in which a config file takes it literally."""
    return re.sub(r"(?<!\\)(\\*+)\$\{", r"\1\1\\${", text)


def with_variables(masked: str) -> str:
    """Return a masked text with the value of each `${oc.env:NAME}` that is set. Messages go on hiding those values."""
    return re.sub(r"\$\{oc\.env:(\w+)\}", lambda match: _read_variable(match[1], None) or match[0], masked)


@contextmanager
def _watching_variables() -> Iterator[list[str]]:
    """Collect the names that `${oc.env:...}` asks for."""
    variables: list[str] = []
    token = _variables_read.set(variables)
    try:
        yield variables
    finally:
        _variables_read.reset(token)


def _read_variable(name: str, *default: Any) -> str | None:
    if (variables := _variables_read.get()) is not None:
        variables.append(name)
    if name in os.environ:  # already now, since the rest of the expression may fail and quote it
        add_mask(os.environ[name], f"${{oc.env:{name}}}")
    return oc.env(name, *default)


# It gives what OmegaConf's own gives. As resolvers are global, a file of tools and an imported recipe use it too.
OmegaConf.register_resolver("oc.env", _read_variable, replace=True)
