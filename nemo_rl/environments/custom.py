"""A user's environment, held to the interface."""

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


class Checked(Environment):
    def __init__(self, custom: Custom) -> None:
        self._custom, self._own, self._where = custom, custom(), custom.key
        if not isinstance(self._own, Environment):
            raise UserError(f"{custom.key}: `{custom.code.name}` in {custom.code.path} must be a nemo_rl.Environment")
        for method in ("reset", "step", "close"):
            if not inspect.iscoroutinefunction(getattr(self._own, method)):
                raise UserError(
                    f"{custom.key}: `{custom.code.name}` in {custom.code.path} needs an `async def {method}`"
                )
        # A class may list its methods in its body, where they are not bound yet.
        methods = [value for kind in type(self._own).__mro__ for value in vars(kind).values()]
        self._listed = list(self._own.tools)
        self.tools = [tool.__get__(self._own) if tool in methods else tool for tool in self._own.tools]

    def prepare(self, task: Task) -> Task:
        with self._custom.code.blamed(f"{self._custom.key}, on {task.location}"):
            if not isinstance(prepared := self._own.prepare(task), Task):
                raise UserError(f"`prepare` must return a Task, not {prepared!r:.200}")
        return prepared

    async def reset(self, task: Task) -> list[Message]:
        self._where, self._own.task = f"{self._custom.key}, on {task.location}", task
        with self._custom.code.blamed(self._where):
            messages = await self._own.reset(task)
            if not (isinstance(messages, list) and messages and all("role" in message for message in messages)):
                raise UserError(f"`reset` must return a list of messages, not {messages!r:.200}")
            if list(self._own.tools) != self._listed:
                raise UserError(
                    "`tools` go into the prompts before the run, so set them in the class or its `__init__`"
                )
        return (
            _read(messages, "its messages") if any(isinstance(m.get("content"), list) for m in messages) else messages
        )

    async def step(self, message: Message) -> Transition:
        with self._custom.code.blamed(self._where):
            return checked(await self._own.step(message))

    async def close(self) -> None:
        with self._custom.code.blamed(self._where):
            await self._own.close()


def _read(messages: Any, where: str) -> list[Message]:
    return to_messages(MediaReader(MediaConfig(), where).with_markers(messages), "user", where)


def checked(given: Any) -> Transition:
    if not (isinstance(given, Transition) and math.isfinite(given.reward)):
        raise UserError(f"it must return a Transition with a finite reward, not {given!r:.200}")
    if odd := [name for name, value in given.metrics.items() if not isinstance(value, Real)]:
        raise UserError(f"the metric {odd[0]!r} is not a number")
    observations = _read(given.observations, "the observations") if given.observations else []
    return Transition(float(given.reward), bool(given.done), observations, given.metrics)
