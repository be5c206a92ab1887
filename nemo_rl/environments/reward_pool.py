"""Compute rewards in worker processes, so that a call that hangs or crashes cannot take the run with it."""

import asyncio
import logging
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from multiprocessing import Pipe
from queue import SimpleQueue
from typing import Self

import numpy as np

from nemo_rl.config.environment import RewardConfig, Scope
from nemo_rl.config.hiding import hide_secrets
from nemo_rl.data.cache import cached
from nemo_rl.data.task import Message, Task
from nemo_rl.environments.answer_trials import (
    DistinctAnswers,
    distinct_answers,
    require_readable_answer,
    try_each_answer,
)
from nemo_rl.environments.interface import Exchange, Score, as_reply
from nemo_rl.environments.rate_limit import RateLimit
from nemo_rl.environments.reward_arguments import RewardArguments
from nemo_rl.environments.reward_function import Call, RewardFault, RewardFunction, RewardResult, Signature
from nemo_rl.environments.trl_rewards import trl_columns
from nemo_rl.errors import RunError, UserError

log = logging.getLogger(__name__)

_PAUSES = (0.0, 0.1, 0.5)  # seconds before each attempt at a call
_SERVE = "import sys; from nemo_rl.environments.reward_function import serve; serve(int(sys.argv[1]))"


class RewardPool:
    """The worker processes of one reward function. Use it in a `with` block, which stops them at its end.

    A thread waits for each worker and keeps its time limit, so neither depends on the caller's event loop.
    """

    def __init__(self, config: RewardConfig, plugins: Sequence[str] = ()) -> None:
        self._config = config
        self._reward = RewardFunction.read(str(config.reward))
        self.fingerprint = self._reward.fingerprint
        self._columns: dict[str, None] = {}  # of all rows that `check` has seen, in order
        self._rate_limit = RateLimit(config.max_calls_per_minute)
        # Pickled once, so that a worker that replaces another gets the very same function.
        setup = pickle.dumps((self._reward, list(plugins), config.reward_kwargs))
        self._workers = [_Worker(setup, str(self._reward)) for _ in range(config.num_workers)]
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(config.num_workers, thread_name_prefix="reward")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._rate_limit.close()
        for worker in self._workers:
            worker.stop()
        self._threads.shutdown()
        for worker in self._workers:
            worker.connection.close()

    @property
    def scope(self) -> Scope:
        """What one call scores: a response, a group or a batch."""
        return self._arguments.scope

    @property
    def reads_the_answer(self) -> bool:
        """Whether the function asks for the row's answer."""
        names = {name.removesuffix("s") for name in self._arguments.signature.names}
        return bool(names & {"answer", "ground_truth", "solution"})

    def check(self, tasks: Sequence[Task]) -> list[Score]:
        """Raise UserError unless the reward loads, finds its arguments in every task, and takes their answers.

        Return the score of a trial on the first task.
        """
        answers = self.check_rows(tasks)
        if not len(tasks):
            return []
        trial = self.try_out(tasks[0])
        if trial.metrics["reward_timeouts"]:
            log.warning(
                f"{self._reward} ran out of time on a trial response. "
                f"Is reward_timeout={self._config.reward_timeout:g} enough?"
            )
        elif self._reward.code and answers:
            code = [self.fingerprint, repr(self._reward.code.neighbours())]
            settings = [code, repr(hide_secrets(self._config.reward_kwargs)), self.scope, list(self._columns)]
            cached(tasks, "trials", settings, lambda: try_each_answer(tasks, answers, self.try_out))
        return [trial]

    def check_rows(self, tasks: Sequence[Task]) -> DistinctAnswers | None:
        """Do the part of `check` that does not call the function, and return the answers to try it on, if any."""
        arguments = self._arguments
        is_math = not self._reward.code

        def find_columns() -> dict[str, None]:
            return {name: None for task in tasks for name in trl_columns(task)}

        def check_arguments() -> None:
            for task in tasks:
                arguments.call_for([Exchange(task, as_reply(""), ids=())], self._columns)
                if is_math and "answer" not in self._config.reward_kwargs:
                    require_readable_answer(task)

        if arguments.is_trl:
            self._columns |= cached(tasks, "columns", [], find_columns)
        given = [list(self._config.reward_kwargs), list(self._columns)]
        cached(tasks, "arguments", [is_math, arguments.signature, self._config.reward_scope, given], check_arguments)
        if len(tasks) and self.reads_the_answer and not is_math:
            return distinct_answers(tasks)
        return None

    def try_out(self, task: Task, response: str | None = None) -> Score:
        """Score a response that no policy wrote: by default, the task's own answer."""
        if response is None:
            response = "42" if task.answer is None else str(task.answer)
        exchange = Exchange(task, as_reply(response), ids=[0], spell=lambda _: response)
        # A function of several responses may compare them, so it gets two.
        return self._score([exchange] if self.scope == "response" else [exchange, exchange])[0]

    async def score(self, task: Task, reply: Message) -> Score:
        """Score one reply."""
        return (await self.score_together([Exchange(task, reply)]))[0]

    async def score_together(self, exchanges: Sequence[Exchange]) -> list[Score]:
        """Score these responses in one call of the function.

        Cancelling drops a call that is still waiting for a worker. One that has begun runs on, within its time limit.
        """
        return await asyncio.wrap_future(self._threads.submit(self._score, exchanges))

    @cached_property
    def _arguments(self) -> RewardArguments:
        with self._idle_worker() as worker:
            return RewardArguments(self._reward, worker.wait_until_loaded(), self._config)

    @contextmanager
    def _idle_worker(self) -> Iterator["_Worker"]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def _score(self, exchanges: Sequence[Exchange]) -> list[Score]:
        """Call the function, and try again if it raises or its process dies."""
        call = self._arguments.call_for(exchanges, self._columns)
        timeout = self._config.reward_timeout * len(exchanges)
        location = exchanges[0].task.location
        with self._idle_worker() as worker:
            for retries, pause in enumerate(_PAUSES):
                time.sleep(pause)
                worker.wait_until_loaded()
                self._rate_limit.wait()
                reply = worker.call(call, timeout)
                counts = {"reward_timeouts": float(reply is None), "reward_retries": float(retries)}
                if reply is None:
                    return [Score(0.0, counts)] * len(exchanges)
                if isinstance(reply, UserError):
                    raise UserError(f"{self._reward} {reply}, on {location}.")
                if not isinstance(reply, RewardFault):
                    pairs = zip(reply, exchanges, strict=True)
                    return [self._as_score(result, exchange, counts) for result, exchange in pairs]
        advice = ""
        if call.is_trl and isinstance(call.arguments.get("completions", [None])[0], str):
            advice = ". As in TRL, its `completions` are texts where the row's prompt is text, and otherwise messages."
        raise UserError(f"{self._reward} failed {len(_PAUSES)} times on {location}: {reply}{advice}")

    def _as_score(self, result: RewardResult | None, exchange: Exchange, counts: dict[str, float]) -> Score:
        if result is None:
            return Score(0.0, counts, applies=False)
        numbers, token_rewards = result
        metrics = counts | {f"reward/{key}": number for key, number in numbers.items() if key != "score"}
        if token_rewards is None:
            return Score(numbers["score"], metrics)
        if exchange.ids is None or len(token_rewards) != len(exchange.ids):
            raise UserError(
                f"{self._reward} returned a list of {len(token_rewards)}, on {exchange.task.location}. That must be a "
                "reward for each of a sampled response's tokens, which a parameter `response_tokens` gets."
            )
        return Score(math.fsum([numbers["score"], *token_rewards]), metrics, np.array(token_rewards))


class _Worker:
    """One worker process, which is replaced when it hangs or dies.

    It is a fresh interpreter, because multiprocessing would either fork torch's threads or run the user's script again.
    """

    def __init__(self, setup: bytes, reward_name: str) -> None:
        self._setup = setup
        self._reward_name = reward_name
        self._loaded: Signature | UserError | None  # None while the function is loading
        self._lock = threading.RLock()
        self._start()

    def wait_until_loaded(self) -> Signature:
        """Wait, with no time limit, until the function has loaded, and return its signature."""
        deaths = 0
        while self._loaded is None:
            try:
                self._loaded = self.connection.recv()
            except (EOFError, OSError):
                cause = self._cause_of_death()
                deaths += 1
                was_killed = (self._process.returncode or 0) < 0
                if was_killed and deaths < len(_PAUSES):
                    self._replace()
                else:
                    self._loaded = UserError(f"{self._reward_name} failed to load: {cause}.")
        if isinstance(self._loaded, UserError):
            raise UserError(str(self._loaded))
        return self._loaded

    def call(self, call: Call, timeout: float) -> list[RewardResult | None] | UserError | RewardFault | None:
        """Return the worker's reply, or None if it ran out of time."""
        with suppress(EOFError, OSError):
            self.connection.send(call)
            if self.connection.poll(timeout):
                return self.connection.recv()
            if self._process.poll() is None:
                self._replace()
                return None
        fault = RewardFault(self._cause_of_death())
        self._replace()
        return fault

    def stop(self) -> None:
        """Kill the process and all that it has started."""
        with self._lock:
            self._running = False
            if self._guard.returncode is None:
                os.killpg(self._guard.pid, signal.SIGKILL)
                self._guard.communicate()
                self._process.wait()

    def _start(self) -> None:
        # The guard's input ends when we do, however we die, and it then kills its process group: the worker, even
        # one stuck in C code, and whatever that started. Ctrl-C does not reach the group.
        self._guard = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=subprocess.PIPE, process_group=0)
        self.connection, worker_end = Pipe()
        with worker_end:
            self._process = subprocess.Popen(
                [sys.executable, "-uP", "-c", _SERVE, str(worker_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # a reward's prints must not mix with a command's output
                pass_fds=[worker_end.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=self._guard.pid,
            )
        with suppress(OSError):  # `wait_until_loaded` finds out that it has died
            self.connection.send_bytes(self._setup)
        self._loaded = None
        self._running = True

    def _replace(self) -> None:
        with self._lock:
            if not self._running:
                raise RunError("The reward pool was closed during a call.")
            self.stop()
            self.connection.close()
            self._start()

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=1)
        return f"its process died with status {self._process.returncode}"
