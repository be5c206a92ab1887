"""A reward as a plain function: where it is, what it asks for, and the worker process that calls it."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from nemo_rl.data.task import Task
from nemo_rl.errors import UserError
from nemo_rl.user_code import UserCode, import_plugins


class RewardFault(Exception):
    """A call raised or its process died. Another attempt may succeed."""


@dataclass(frozen=True)
class Source:
    code: UserCode | None = None  # None is the built-in `math`

    @classmethod
    def read(cls, reward: str) -> "Source":
        if reward != "math" and ".py:" not in reward:
            raise UserError(f"The reward must be `math` or PATH.py:NAME, or in a run model:NAME, not `{reward}`.")
        return cls(None if reward == "math" else UserCode.read(reward, "The reward"))

    @property
    def fingerprint(self) -> str:
        return self.code.fingerprint if self.code else "math"

    def load(self) -> Callable[..., Any]:
        if self.code:
            return self.code.load()
        from nemo_rl.environments.math_reward import math_reward, warm_up

        warm_up()
        return math_reward

    def describe(self, error: BaseException) -> str:
        return self.code.describe(error) if self.code else f"{type(error).__name__}: {error}"

    def __str__(self) -> str:
        return f"The reward `{self.code.name}` in {self.code.path}" if self.code else "The reward `math`"


@dataclass(frozen=True)
class Signature:
    source: Source
    required: dict[str, bool]  # by parameter name
    takes_all: bool

    def bind(self, task: Task, response: str, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of one call."""
        for key in kwargs:
            if not (self.takes_all or key in self.required):
                raise UserError(f"{self.source} does not take reward_kwargs.{key}, only: {', '.join(self.required)}.")
            if key in ("response", "solution_str"):
                raise UserError(f"reward_kwargs.{key} would hide the response from the reward. Rename it.")
        offered = _offered(task, response) | kwargs
        for name, required in self.required.items():
            if required and name not in offered:
                remedy = "Add that column, give the parameter a default, or set it in reward_kwargs"
                if name in ("answer", "ground_truth"):
                    remedy = "Name the answer's column with data.answer_key (for `nemo-rl score`, --answer-key)"
                raise UserError(
                    f"{self.source} asks for `{name}`, which {task.location} lacks. "
                    f"Its columns are: {', '.join(task.row)}. {remedy}."
                )
        return {name: value for name, value in offered.items() if self.takes_all or name in self.required}


def _offered(task: Task, response: str) -> dict[str, Any]:
    prompt = next((message["content"] for message in reversed(task.messages) if message["role"] == "user"), None)
    if isinstance(prompt, list):
        prompt = "".join(part.get("text", "") for part in prompt)
    verl = {"data_source": task.dataset, "extra_info": {}, "ground_truth": task.answer}
    ours = {"prompt": prompt, "messages": task.messages or None, "answer": task.answer}
    offered = verl | task.row | ours | {"response": response, "solution_str": response}
    return {name: value for name, value in offered.items() if value is not None or name not in (*ours, "ground_truth")}


def serve(descriptor: int) -> None:
    """A worker's life: receive a Source and plugins, send its Signature, and answer calls. Errors are sent too."""
    with suppress(EOFError, ConnectionError):  # the driver has gone
        _serve(Connection(descriptor))


def _serve(connection: Connection) -> None:
    source, plugins = connection.recv()
    try:
        import_plugins(plugins)
        function = source.load()
        connection.send(_signature(source, function))
    except BaseException as error:
        connection.send(UserError(f"{source} failed to load: {source.describe(error)}"))
        return
    runner = asyncio.Runner()  # one loop for all calls, as an async client is tied to its loop
    while True:
        arguments = connection.recv()
        try:
            result = function(**arguments)
            result = runner.run(result) if inspect.iscoroutine(result) else result
        except BaseException as error:
            connection.send(RewardFault(source.describe(error)))
        else:
            connection.send(_numbers(result))


def _signature(source: Source, function: Callable[..., Any]) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    required = {p.name: p.default is p.empty for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    return Signature(source, required, any(p.kind is p.VAR_KEYWORD for p in parameters))


def _numbers(result: Any) -> dict[str, float] | UserError:
    numbers = {}
    for key, value in (result if isinstance(result, Mapping) else {"score": result}).items():
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if math.isfinite(value):  # takes numpy's and torch's scalars, and refuses text
                numbers[str(key)] = float(value)
    if "score" not in numbers:
        return UserError(f"returned {result!r:.200}, not a finite number or a dict with one under `score`")
    return numbers
