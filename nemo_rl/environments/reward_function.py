"""A reward function, and the loop of the worker process that calls it. `reward_pool.py` is the driver's side."""

import asyncio
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from statistics import fmean
from typing import Any, NamedTuple

from nemo_rl.config.objects import is_reference
from nemo_rl.errors import UserError
from nemo_rl.user_code import UserCode, import_plugins
from nemo_rl.user_options import call_by_name, converted, has_var_kwargs, parameters


class RewardFault(Exception):
    """A call raised, or its process died. Another attempt may succeed."""


class RewardResult(NamedTuple):
    """What a reward function returned for one response."""

    numbers: dict[str, float]  # `score`, and any others to log
    token_rewards: list[float] | None


class Signature(NamedTuple):
    """The parameters of a reward function. Only the worker loads the function, so it reports them to the driver."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    takes_kwargs: bool


class Call(NamedTuple):
    """A request to call the function."""

    arguments: dict[str, Any]
    size: int | None  # of the list of results that it must return, or None for a single result
    is_trl: bool


@dataclass(frozen=True)
class RewardFunction:
    """The user's reward function, or the built-in `math` if there is no `code`."""

    code: UserCode | None = None

    @classmethod
    def read(cls, reward: str) -> "RewardFunction":
        if reward == "math":
            return cls()
        if ".py:" not in reward and not is_reference(reward):
            raise UserError(f"The reward must be `math` or PATH.py:NAME, or in a run model:NAME, not `{reward}`.")
        return cls(UserCode.read(reward, "The reward"))

    @property
    def fingerprint(self) -> str:
        return self.code.fingerprint if self.code else "math"

    def load(self) -> Callable[..., Any]:
        if self.code:
            return self.code.load()
        from nemo_rl.environments.math_reward import math_reward, warm_up  # here, because SymPy is slow to import

        warm_up()
        return math_reward

    def describe(self, error: BaseException) -> str:
        """Describe an error that the function raised."""
        return self.code.describe(error) if self.code else f"{type(error).__name__}: {error}"

    def __str__(self) -> str:
        return f"The reward {self.code}" if self.code else "The reward `math`"


def serve(descriptor: int) -> None:
    """Run a worker: receive the function, send its `Signature`, and answer each `Call`. Errors are sent as replies."""
    with suppress(EOFError, ConnectionError):  # the driver has gone
        _serve(Connection(descriptor))


def _serve(connection: Connection) -> None:
    reward, plugins, options = connection.recv()
    try:
        import_plugins(plugins)
        function = reward.load()
        options = converted(function, options, "reward_kwargs")
        declared = parameters(function)
        required = tuple(name for name, parameter in declared.items() if parameter.default is parameter.empty)
        connection.send(Signature(tuple(declared), required, has_var_kwargs(function)))
    except BaseException as error:
        connection.send(UserError(f"{reward} failed to load: {reward.describe(error)}"))
        return

    runner = asyncio.Runner()  # one loop for all calls, because an async client is tied to the loop that it began on
    while True:
        call = connection.recv()
        logger = _TrlLogger()
        arguments = call.arguments | logger.functions() if call.is_trl else call.arguments
        try:
            returned = call_by_name(function, arguments, options, fill_kwargs=True)
            if inspect.iscoroutine(returned):
                returned = runner.run(returned)
        except BaseException as error:
            connection.send(RewardFault(reward.describe(error)))
            continue
        try:
            connection.send(_read_results(returned, call, logger.means()))
        except UserError as error:
            connection.send(error)


class _TrlLogger:
    """The two logging functions that TRL passes to a reward."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)

    def functions(self) -> dict[str, Callable[..., None]]:
        return {"log_metric": self._log_metric, "log_extra": self._log_extra}

    def means(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self._values.items()}

    def _log_metric(self, name: str, value: float) -> None:
        if _is_finite(value):
            self._values[str(name)].append(float(value))

    def _log_extra(self, column: str, values: list[Any]) -> None:
        """Drop a column that is meant for TRL's table of completions, which a run here does not have."""


def _read_results(returned: Any, call: Call, logged: dict[str, float]) -> list[RewardResult | None]:
    """Return a result for each response of a call. None means that the reward does not apply to that response."""
    if call.size is None:
        return [read_result(returned)]
    items = _without_arrays(returned)
    if not isinstance(items, list | tuple) or len(items) != call.size:
        raise UserError(f"returned {items!r:.200}, not a list with a result for each of its {call.size} responses")
    results = [None if item is None and call.is_trl else read_result(item) for item in items]
    return [result and result._replace(numbers=logged | result.numbers) for result in results]


def read_result(returned: Any) -> RewardResult:
    """Read a number, a list of the tokens' rewards, or a dict with `score`, `token_rewards` and numbers to log."""
    fields = _without_arrays(returned)
    if isinstance(fields, list | tuple):
        fields = {"token_rewards": fields}
    elif not isinstance(fields, Mapping):
        fields = {"score": fields}

    token_rewards = _without_arrays(fields.get("token_rewards"))
    if token_rewards is not None:
        if not (isinstance(token_rewards, list | tuple) and all(map(_is_finite, token_rewards))):
            raise UserError(
                f"returned {returned!r:.200}, in which the tokens' rewards are not a list of finite numbers"
            )
        token_rewards = list(map(float, token_rewards))

    numbers = {str(key): float(value) for key, value in fields.items() if key != "token_rewards" and _is_finite(value)}
    needs_a_score = "score" in fields or token_rewards is None
    if needs_a_score and "score" not in numbers:
        raise UserError(f"returned {returned!r:.200}, not a finite number or a dict with one under `score`")
    return RewardResult({"score": 0.0} | numbers, token_rewards)


def _without_arrays(value: Any) -> Any:
    """Turn a NumPy array or a tensor into a list or a number."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)  # this takes NumPy's and torch's scalars, and refuses text
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
