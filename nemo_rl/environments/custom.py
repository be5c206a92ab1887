"""A wrapper that checks the user's environment against the interface, and names it in errors."""

import inspect
import math
from numbers import Real
from typing import Any

from nemo_rl.config.data import MediaConfig
from nemo_rl.data.media_files import MediaReader
from nemo_rl.data.messages import to_messages
from nemo_rl.data.task import Message, Task
from nemo_rl.environments.interface import Environment, Transition
from nemo_rl.errors import UserError
from nemo_rl.user_code import Custom


class CustomEnvironment(Environment):
    """One instance of the user's class. Each call is passed on, and what it returns is checked."""

    def __init__(self, custom: Custom) -> None:
        self._custom = custom
        self._inner = custom()
        self._where = custom.key  # for messages; `reset` adds the row
        if not isinstance(self._inner, Environment):
            raise UserError(f"{custom.key}: {custom.code} must be a nemo_rl.Environment")
        for method in ("reset", "step", "close"):
            if not inspect.iscoroutinefunction(getattr(self._inner, method)):
                raise UserError(f"{custom.key}: {custom.code} needs an `async def {method}`")
        self._declared_tools = list(self._inner.tools)
        # A class may list its methods as tools in its body, where they are not bound to an instance yet.
        methods = [value for base in type(self._inner).__mro__ for value in vars(base).values()]
        self.tools = [tool.__get__(self._inner) if tool in methods else tool for tool in self._declared_tools]

    @property
    def has_own_prepare(self) -> bool:
        """Whether the user's class does anything to its tasks before the run."""
        return getattr(self._inner.prepare, "__func__", None) is not Environment.prepare

    def prepare(self, task: Task) -> Task:
        with self._custom.code.blamed(f"{self._custom.key}, on {task.location}"):
            prepared = self._inner.prepare(task)
            if not isinstance(prepared, Task):
                raise UserError(f"`prepare` must return a Task, not {prepared!r:.200}")
        return prepared

    async def reset(self, task: Task) -> list[Message]:
        self._where = f"{self._custom.key}, on {task.location}"
        self._inner.task = task
        with self._custom.code.blamed(self._where):
            messages = await self._inner.reset(task)
            if not (isinstance(messages, list) and messages and all("role" in message for message in messages)):
                raise UserError(f"`reset` must return a list of messages, not {messages!r:.200}")
            if list(self._inner.tools) != self._declared_tools:
                raise UserError(
                    "`tools` go into the prompts before the run, so set them in the class or its `__init__`"
                )
        if any(isinstance(message.get("content"), list) for message in messages):
            return _read_messages(messages, "its messages")
        return messages

    async def step(self, message: Message) -> Transition:
        with self._custom.code.blamed(self._where):
            return checked_transition(await self._inner.step(message))

    async def close(self) -> None:
        with self._custom.code.blamed(self._where):
            await self._inner.close()


def checked_transition(returned: Any) -> Transition:
    """Check what the user's code returned as a transition, and return it with plain values."""
    if not (isinstance(returned, Transition) and math.isfinite(returned.reward)):
        raise UserError(f"it must return a Transition with a finite reward, not {returned!r:.200}")
    for name, value in returned.metrics.items():
        if not isinstance(value, Real):
            raise UserError(f"the metric {name!r} is not a number")
    observations = _read_messages(returned.observations, "the observations") if returned.observations else []
    return Transition(float(returned.reward), bool(returned.done), observations, returned.metrics)


def _read_messages(messages: Any, where: str) -> list[Message]:
    """Return messages in the standard form, with a marker in the place of each picture."""
    return to_messages(MediaReader(MediaConfig(), where).with_markers(messages), "user", where)
