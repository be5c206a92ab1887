"""A reward as a plain function: where it is, what it asks for, and the worker process that calls it."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NamedTuple

from nemo_rl.data.media import without_markers
from nemo_rl.data.task import Task
from nemo_rl.errors import UserError
from nemo_rl.user_code import UserCode, import_plugins
from nemo_rl.user_options import converted, parameters, takes_any

if TYPE_CHECKING:  # a reward's process starts faster without NumPy
    from nemo_rl.environments.interface import Exchange

_PLURALS = (
    *("response", "reasoning", "content", "transcript", "prompt", "answer"),
    *("solution_str", "ground_truth", "data_source", "extra_info"),
)
_PARTS = {"reasoning": "reasoning_content", "content": "content"}  # a parameter's name, and the reply's key


class RewardFault(Exception):
    """A call raised or its process died. Another attempt may succeed."""


class Verdict(NamedTuple):
    numbers: dict[str, float]  # `score`, and others to log
    token_rewards: list[float] | None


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

    def bind(self, exchanges: Sequence["Exchange"], kwargs: dict[str, Any], as_lists: bool) -> dict[str, Any]:
        """The arguments of one call, beside `kwargs`."""
        for key in kwargs:
            if not (self.takes_all or key in self.required):
                raise UserError(f"{self.source} does not take reward_kwargs.{key}, only: {', '.join(self.required)}.")
            if key.removesuffix("s") in ("response", "solution_str"):
                raise UserError(f"reward_kwargs.{key} would hide the response from the reward. Rename it.")
        rows = [self._arguments(exchange, kwargs, as_lists) for exchange in exchanges]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name) for row in rows] for name in names} if as_lists else rows[0]

    def _arguments(self, exchange: "Exchange", kwargs: dict[str, Any], in_plural: bool) -> dict[str, Any]:
        task = exchange.task
        offered = _offered(task, exchange.reply["response"]) | self._parts(exchange, kwargs)
        offered["solution_str"] = without_markers(exchange.text)
        if "transcript" in self.required or (in_plural and "transcripts" in self.required):
            offered["transcript"] = exchange.transcript
        if in_plural:
            offered |= {f"{name}s": offered[name] for name in _PLURALS if name in offered}
        if exchange.ids is not None and "response_ids" in self.required:
            offered["response_ids"] = list(map(int, exchange.ids))
        if exchange.ids is not None and "response_tokens" in self.required:
            offered["response_tokens"] = [exchange.spell(int(token)) for token in exchange.ids]
        for name, required in self.required.items():
            if required and name not in offered and name not in kwargs:
                raise UserError(
                    f"{self.source} asks for `{name}`, which {task.location} lacks. "
                    f"Its columns are: {', '.join(task.row)}. {_remedy(name, in_plural)}."
                )
        return {n: value for n, value in offered.items() if (self.takes_all or n in self.required) and n not in kwargs}

    def _parts(self, exchange: "Exchange", kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the reply's reasoning and content. Columns have those names too, so each also has a longer one."""
        task, parts = exchange.task, {}
        for name, key in _PARTS.items():
            own = exchange.reply.get(key, "")
            if name not in task.row or not self.source.code:
                parts[name] = own
            elif {name, f"{name}s"} & (self.required.keys() - kwargs.keys()):
                raise UserError(
                    f"{self.source} asks for `{name}`, which is both a part of the response and a column of "
                    f"{task.location}. Name the parameter `response_{name}` or `row_{name}`."
                )
            longer = {f"response_{name}": own} | ({f"row_{name}": task.row[name]} if name in task.row else {})
            parts |= {parameter: value for parameter, value in longer.items() if parameter in self.required}
        return parts


def _remedy(name: str, in_plural: bool) -> str:
    if name.endswith("s") and name[:-1] in _PLURALS and not in_plural:
        return "To score several responses in one call, set reward_scope to group or batch"
    if name.removesuffix("s") in ("answer", "ground_truth"):
        return "Name the answer's column with data.answer_key (for `nemo-rl score`, --answer-key)"
    return "Add that column, give the parameter a default, or set it in reward_kwargs"


def _offered(task: Task, response: str) -> dict[str, Any]:
    verl = {"data_source": task.dataset, "extra_info": {}, "ground_truth": task.answer}
    ours = {"prompt": task.question, "messages": task.messages or None, "answer": task.answer}
    offered = verl | task.row | ours | {"response": response}
    return {name: value for name, value in offered.items() if value is not None or name not in (*ours, "ground_truth")}


def serve(descriptor: int) -> None:
    """A worker's life: receive what to load, send its Signature, and answer calls. Errors are sent too."""
    with suppress(EOFError, ConnectionError):  # the driver has gone
        _serve(Connection(descriptor))


def _serve(connection: Connection) -> None:
    source, plugins, kwargs = connection.recv()
    try:
        import_plugins(plugins)
        function = source.load()
        kwargs = converted(function, kwargs, "reward_kwargs")
        required = {name: each.default is each.empty for name, each in parameters(function).items()}
        connection.send(Signature(source, required, takes_any(function)))
    except BaseException as error:
        connection.send(UserError(f"{source} failed to load: {source.describe(error)}"))
        return
    runner = asyncio.Runner()  # one loop for all calls, as an async client is tied to its loop
    while True:
        arguments, count = connection.recv()
        try:
            result = function(**arguments, **kwargs)
            result = runner.run(result) if inspect.iscoroutine(result) else result
        except BaseException as error:
            connection.send(RewardFault(source.describe(error)))
        else:
            try:
                connection.send(list(map(read_result, [result] if count is None else _listed(result, count))))
            except UserError as error:
                connection.send(error)


def _listed(results: Any, count: int) -> list[Any]:
    results = _plain(results)
    if not isinstance(results, list | tuple) or len(results) != count:
        raise UserError(f"returned {results!r:.200}, not a list with a result for each of its {count} responses")
    return list(results)


def read_result(result: Any) -> Verdict:
    given = _plain(result)
    if not isinstance(given, Mapping):
        given = {"token_rewards" if isinstance(given, list | tuple) else "score": given}
    earned = _plain(given.get("token_rewards"))
    numbers = {str(key): float(value) for key, value in given.items() if _is_finite(value) and key != "token_rewards"}
    if earned is not None and not (isinstance(earned, list | tuple) and all(map(_is_finite, earned))):
        raise UserError(f"returned {result!r:.200}, in which the tokens' rewards are not a list of finite numbers")
    if "score" not in numbers and ("score" in given or earned is None):
        raise UserError(f"returned {result!r:.200}, not a finite number or a dict with one under `score`")
    return Verdict({"score": 0.0} | numbers, None if earned is None else list(map(float, earned)))


def _plain(value: Any) -> Any:
    """From NumPy's or torch's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_finite(value: Any) -> bool:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return math.isfinite(value)  # takes numpy's and torch's scalars, and refuses text
    return False
