"""Checks of what is passed to the entry points, so that a wrong type gets a message before anything loads."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from nemo_rl.config.objects import name_of
from nemo_rl.config.run import RunConfig
from nemo_rl.errors import UserError

_ENTRY_POINTS = {"eval": "evaluate", "generate": "generate"}  # of the configs that do not train


def check_config(config: object, entry_point: str) -> None:
    if not isinstance(config, RunConfig):
        raise UserError(f"nemo_rl.{entry_point} takes what nemo_rl.load_config returns, not a {type(config).__name__}.")
    loaded_for = config.command
    own_entry_point = _ENTRY_POINTS.get(loaded_for)
    if own_entry_point and entry_point != own_entry_point:
        raise UserError(f"this config was loaded for {loaded_for}: pass it to nemo_rl.{own_entry_point}")
    for algorithm, name in _ENTRY_POINTS.items():
        if entry_point == name and loaded_for != algorithm:
            raise UserError(f"this config was loaded for {loaded_for}: load it for {algorithm}")


def check_loop(loop: object) -> None:
    if loop is None:
        return
    if not _takes(loop, 1):
        raise UserError(f"loop must be a function of one argument, the run. It is {_describe(loop)}.")
    if inspect.isgeneratorfunction(loop) or inspect.iscoroutinefunction(loop):
        raise UserError("loop must be a plain function. With `yield` or `async`, calling it would train nothing.")


def check_callbacks(callbacks: object) -> None:
    if isinstance(callbacks, str) or not isinstance(callbacks, Sequence):
        raise UserError(f"callbacks must be a list of functions, not a {type(callbacks).__name__}.")
    for index, callback in enumerate(callbacks):
        if not _takes(callback, 2) or inspect.iscoroutinefunction(callback):
            raise UserError(
                f"callbacks[{index}] must be a plain function of (step, metrics). It is {_describe(callback)}."
            )


def describe_loop(loop: Callable[..., Any] | None) -> str:
    """Return what stands for a loop in a checkpoint, so that another loop does not resume it unnoticed."""
    if loop is None:
        return "the algorithm's own"
    return name_of(loop)


def _takes(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        return False
    except ValueError:  # a builtin, such as `print`, may have no signature
        return True
    return True


def _describe(value: object) -> str:
    if inspect.isfunction(value):
        return f"{value.__name__}{inspect.signature(value)}"
    return f"a {type(value).__name__}"
