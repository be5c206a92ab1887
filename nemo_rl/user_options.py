"""The options of a user's function or class are its parameters, and their annotations say what is valid."""

import difflib
import inspect
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from nemo_rl.errors import UserError


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those that have a name of their own."""
    every = inspect.signature(function).parameters
    return {name: each for name, each in every.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def takes_any(function: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())


def validated(function: Callable[..., Any], given: dict[str, Any], key: str, inputs: Collection[str]) -> dict[str, Any]:
    """`given` is the config's `key`, and the caller has the `inputs` to offer."""
    own = {name: each for name, each in parameters(function).items() if name not in inputs}
    if unknown := [name for name in given if name not in parameters(function) and not takes_any(function)]:
        nearest = difflib.get_close_matches(unknown[0], own, n=1)
        advice = f"did you mean {nearest[0]}?" if nearest else f"the options are: {', '.join(own) or 'none'}."
        raise UserError(f"{key}.{unknown[0]}: unknown option; {advice}")
    if missing := [name for name, each in own.items() if each.default is each.empty and name not in given]:
        offer = f" What it can ask for without that: {', '.join(inputs)}." if inputs else ""
        raise UserError(f"{key}.{missing[0]}: this parameter has no default, so it needs a value.{offer}")
    return converted(function, given, key)


def converted(function: Callable[..., Any], given: dict[str, Any], key: str) -> dict[str, Any]:
    values = dict(given)
    for name, parameter in parameters(function).items():
        if name in given and parameter.annotation is not parameter.empty:
            with suppress(NameError):  # a type that is imported only for type checkers
                values[name] = _convert(given[name], _resolved(parameter.annotation, function), f"{key}.{name}")
    return values


def _resolved(annotation: Any, function: Callable[..., Any]) -> Any:
    return eval(annotation, vars(sys.modules[function.__module__])) if isinstance(annotation, str) else annotation


def _convert(value: Any, annotation: Any, key: str) -> Any:
    from pydantic import ConfigDict, TypeAdapter, ValidationError  # a reward's process seldom needs it

    # Within a tuple, because a model or a dataclass at the top would refuse the settings.
    settings = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    try:
        return TypeAdapter(tuple[annotation], config=settings).validate_python((value,))[0]
    except ValidationError as error:
        first = error.errors()[0]  # without the value, which may be a secret
        raise UserError(f"{'.'.join([key, *map(str, first['loc'][1:])])}: {first['msg']}") from None
