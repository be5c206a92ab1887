"""Calling a function by its parameters' names.

A user's function gets the inputs that it names. Its other parameters are its options, which come from the config and
are checked by their annotations.
"""

import difflib
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from nemo_rl.errors import UserError


def call_by_name(
    function: Callable[..., Any],
    inputs: Mapping[str, Any],
    options: Mapping[str, Any] | None = None,
    *,
    fill_kwargs: bool = False,
) -> Any:
    """Call a function with all the `options`, and with those of the `inputs` that it names.

    With `fill_kwargs`, a function that has `**kwargs` gets the other inputs too. An option, or a keyword that
    `functools.partial` has bound, wins over an input of the same name.
    """
    if fill_kwargs and has_var_kwargs(function):
        wanted = [name for name in inputs if name not in bound_keywords(function)]
    else:
        wanted = [name for name in parameters(function) if name in inputs]
    arguments = {name: inputs[name] for name in wanted}
    arguments.update(options or {})
    return function(**arguments)


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return a function's parameters, without `*args`, `**kwargs` and those that `functools.partial` has bound."""
    bound = bound_keywords(function)
    named = {}
    for name, parameter in _signature(function).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not is_variadic and name not in bound:
            named[name] = parameter
    return named


def bound_keywords(function: Callable[..., Any]) -> Collection[str]:
    """Return the names of the parameters that `functools.partial` has given a value."""
    return function.keywords.keys() if isinstance(function, partial) else ()


def has_var_kwargs(function: Callable[..., Any]) -> bool:
    """Return whether a function has `**kwargs`."""
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in _signature(function).parameters.values())


def underlying(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the plain function or class behind a partial, a bound method or a callable instance."""
    while isinstance(function, partial):
        function = function.func
    is_function_or_class = inspect.isroutine(function) or isinstance(function, type)
    # A decorator such as `functools.cache` makes an object that has the signature of the function in it.
    is_decorated = hasattr(function, "__wrapped__")
    if not (is_function_or_class or is_decorated):
        function = function.__call__  # type: ignore[operator]
    return getattr(function, "__func__", function)


def validated(function: Callable[..., Any], given: dict[str, Any], key: str, inputs: Collection[str]) -> dict[str, Any]:
    """Check the options that the config gives a function at `key`, and return them converted to their types.

    `inputs` names the parameters that the library passes itself, which therefore need no option.
    """
    declared = parameters(function)
    options = {name: parameter for name, parameter in declared.items() if name not in inputs}
    for name in given:
        if name not in declared and not has_var_kwargs(function):
            nearest = difflib.get_close_matches(name, options, n=1)
            advice = f"did you mean {nearest[0]}?" if nearest else f"the options are: {', '.join(options) or 'none'}."
            raise UserError(f"{key}.{name}: unknown option; {advice}")
    for name, parameter in options.items():
        if parameter.default is parameter.empty and name not in given:
            hint = f" Only these parameters are passed automatically: {', '.join(inputs)}." if inputs else ""
            raise UserError(f"{key}.{name}: this parameter has no default, so it needs a value.{hint}")
    return converted(function, given, key)


def converted(function: Callable[..., Any], given: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the options at the config's `key`, each converted to the type that its parameter is annotated with."""
    values = dict(given)
    for name, parameter in parameters(function).items():
        if name in given and parameter.annotation is not parameter.empty:
            with suppress(NameError):  # a type that is imported only for type checkers
                annotation = _evaluate(parameter.annotation, function)
                values[name] = _convert(given[name], annotation, f"{key}.{name}")
    return values


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError as error:
        raise UserError(
            f"Cannot read the parameters of `{underlying(function).__name__}`, which is built in or is a partial with "
            "arguments that it does not take. Wrap it in a function that names its parameters."
        ) from error


def _evaluate(annotation: Any, function: Callable[..., Any]) -> Any:
    """Return an annotation's type. Under `from __future__ import annotations`, the annotation is its source text."""
    if not isinstance(annotation, str):
        return annotation
    inner = inspect.unwrap(underlying(function))
    module = sys.modules.get(inner.__module__)
    # A class has no `__globals__`, so its module's names are used.
    namespace = getattr(inner, "__globals__", None) or getattr(module, "__dict__", {})
    return eval(annotation, namespace)


def _convert(value: Any, annotation: Any, key: str) -> Any:
    """Convert a value to the annotated type, or raise a `UserError` that names its key."""
    # This is imported late, because most reward processes never need it.
    from pydantic import ConfigDict, TypeAdapter, ValidationError

    # The value goes into a tuple, because pydantic refuses these settings for a model or a dataclass at the top.
    settings = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    try:
        return TypeAdapter(tuple[annotation], config=settings).validate_python((value,))[0]
    except ValidationError as error:
        first = error.errors()[0]  # the message leaves out the value, which may be a secret
        inner_keys = [str(part) for part in first["loc"][1:]]  # the first part is the index in the tuple
        full_key = ".".join([key, *inner_keys])
        raise UserError(f"{full_key}: {first['msg']}") from None
