"""A user's environment, held to the interface."""

import inspect
import math
from collections.abc import Callable
from functools import partial

from nemo_rl.config.environment import EnvConfig
from nemo_rl.config.section import is_custom
from nemo_rl.data.task import Message, Task
from nemo_rl.environments.interface import Environment, Transition
from nemo_rl.environments.single_turn import SingleTurn
from nemo_rl.errors import UserError
from nemo_rl.user_code import Custom


def choose_environment(options: EnvConfig, key: str) -> Callable[[], Environment]:
    if not is_custom(options.name):
        return SingleTurn
    custom = Custom.read(options.name, f"{key}.name", options.kwargs)
    trial = custom()
    for method in ("reset", "step"):
        if not inspect.iscoroutinefunction(getattr(trial, method, None)):
            raise UserError(f"{key}.name: `{custom.code.name}` in {custom.code.path} needs an `async def {method}`")
    return partial(_Checked, custom)


class _Checked:
    def __init__(self, custom: Custom) -> None:
        self._custom, self._environment = custom, custom()

    async def reset(self, task: Task) -> list[Message]:
        self._where = f"{self._custom.key}, on {task.location}"
        with self._custom.code.blamed(self._where):
            messages = await self._environment.reset(task)
            if not (isinstance(messages, list) and messages and all("role" in message for message in messages)):
                raise UserError(f"`reset` must return a list of messages, not {messages!r:.200}")
        return messages

    async def step(self, message: Message) -> Transition:
        with self._custom.code.blamed(self._where):
            transition = await self._environment.step(message)
            if not (isinstance(transition, Transition) and math.isfinite(transition.reward)):
                raise UserError(f"`step` must return a Transition with a finite reward, not {transition!r:.200}")
        return transition
