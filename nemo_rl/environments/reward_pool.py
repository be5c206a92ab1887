"""Compute rewards in worker processes, so that a call that hangs or crashes cannot take the run with it."""

import asyncio
import logging
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from multiprocessing import Pipe
from queue import SimpleQueue
from typing import Any, Self

import numpy as np

from nemo_rl.config.environment import RewardConfig
from nemo_rl.data.task import Message, Task
from nemo_rl.environments.answer_trials import require_readable_answer, try_each_answer
from nemo_rl.environments.interface import Exchange, Score, as_reply
from nemo_rl.environments.rate_limit import RateLimit
from nemo_rl.environments.reward_function import RewardFault, Signature, Source, Verdict
from nemo_rl.errors import RunError, UserError

_PAUSES = (0.0, 0.1, 0.5)  # seconds before each attempt at a call
_SERVE = "import sys; from nemo_rl.environments.reward_function import serve; serve(int(sys.argv[1]))"


class RewardPool:
    """Threads wait on the workers and keep the time, so neither depends on the caller's event loop."""

    def __init__(self, config: RewardConfig, plugins: Sequence[str] = ()) -> None:
        self._config = config
        self._source = Source.read(str(config.reward))
        self.fingerprint = self._source.fingerprint
        self._takes_lists = config.reward_scope != "response"
        self._limit = RateLimit(config.max_calls_per_minute)
        self._workers = [_Worker(self._source, plugins, config.reward_kwargs) for _ in range(config.num_workers)]
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(config.num_workers, thread_name_prefix="reward")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._limit.close()
        for worker in self._workers:
            worker.stop()
        self._threads.shutdown()
        for worker in self._workers:
            worker.connection.close()

    def check(self, tasks: Sequence[Task]) -> list[Score]:
        """Raise UserError unless the reward loads, finds its arguments in every task, and takes their answers.

        Return the score of a trial on the first task.
        """
        signature = self._signature()
        for task in tasks:
            signature.bind([Exchange(task, as_reply(""), ())], self._config.reward_kwargs, self._takes_lists)
            if not self._source.code and "answer" not in self._config.reward_kwargs:
                require_readable_answer(task)
        if not len(tasks):
            return []
        first = self.try_out(tasks[0])
        if first.metrics["reward_timeouts"]:
            logging.getLogger(__name__).warning(
                f"{self._source} ran out of time on a trial response. "
                f"Is reward_timeout={self._config.reward_timeout:g} enough?"
            )
        elif self._source.code and self.reads_the_answer:
            try_each_answer(tasks, self.try_out)
        return [first]

    def try_out(self, task: Task, response: str | None = None) -> Score:
        """Score a response that no policy wrote: by default, the task's own answer."""
        if response is None:
            response = "42" if task.answer is None else str(task.answer)
        exchange = Exchange(task, as_reply(response), [0], lambda _: response)
        return self._score([exchange] * (2 if self._takes_lists else 1))[0]

    @cached_property
    def reads_the_answer(self) -> bool:
        names = {name.removesuffix("s") for name in self._signature().required}
        return bool(names & {"answer", "ground_truth", "solution"})

    def _signature(self) -> Signature:
        worker = self._idle.get()
        try:
            return worker.signature()
        finally:
            self._idle.put(worker)

    async def score(self, task: Task, reply: Message) -> Score:
        return (await self.score_together([Exchange(task, reply)]))[0]

    async def score_together(self, exchanges: Sequence[Exchange]) -> list[Score]:
        """In one call. Cancelling drops a call that is waiting. One that has begun runs on, within its time limit."""
        return await asyncio.wrap_future(self._threads.submit(self._score, exchanges))

    def _score(self, exchanges: Sequence[Exchange]) -> list[Score]:
        worker = self._idle.get()
        try:
            return self._attempt(worker, exchanges)
        finally:
            self._idle.put(worker)

    def _attempt(self, worker: "_Worker", exchanges: Sequence[Exchange]) -> list[Score]:
        options, count, where = self._config, len(exchanges), exchanges[0].task.location
        for retries, pause in enumerate(_PAUSES):
            time.sleep(pause)
            arguments = worker.signature().bind(exchanges, options.reward_kwargs, self._takes_lists)
            self._limit.wait()
            reply = worker.call((arguments, count if self._takes_lists else None), options.reward_timeout * count)
            counts = {"reward_timeouts": float(reply is None), "reward_retries": float(retries)}
            if reply is None:
                return [Score(0.0, counts)] * count
            if isinstance(reply, UserError):
                raise UserError(f"{self._source} {reply}, on {where}.")
            if not isinstance(reply, RewardFault):
                return [self._read(*each, counts) for each in zip(reply, exchanges, strict=True)]
        raise UserError(f"{self._source} failed {len(_PAUSES)} times on {where}: {reply}")

    def _read(self, verdict: Verdict, exchange: Exchange, counts: dict[str, float]) -> Score:
        numbers, earned = verdict
        metrics = counts | {f"reward/{key}": number for key, number in numbers.items() if key != "score"}
        if earned is None:
            return Score(numbers["score"], metrics)
        if exchange.ids is None or len(earned) != len(exchange.ids):
            raise UserError(
                f"{self._source} returned a list of {len(earned)}, on {exchange.task.location}. That must be a reward "
                "for each of a sampled response's tokens, which a parameter `response_tokens` gets."
            )
        return Score(math.fsum([numbers["score"], *earned]), metrics, np.array(earned))


class _Worker:
    """A fresh interpreter: multiprocessing would either fork torch's threads or run the user's script again."""

    def __init__(self, source: Source, plugins: Sequence[str], kwargs: dict[str, Any]) -> None:
        self._source, self._plugins, self._kwargs = source, plugins, kwargs
        self._loaded: Signature | UserError | None
        self._lock = threading.RLock()
        self._start()

    def signature(self) -> Signature:
        """Wait, with no time limit, until the function has loaded."""
        deaths = 0
        while self._loaded is None:
            try:
                self._loaded = self.connection.recv()
            except (EOFError, OSError):
                death, deaths = self._death(), deaths + 1
                if deaths < len(_PAUSES) and (self._process.returncode or 0) < 0:  # by a signal
                    self._replace()
                else:
                    self._loaded = UserError(f"{self._source} failed to load: {death}.")
        if isinstance(self._loaded, UserError):
            raise UserError(str(self._loaded))
        return self._loaded

    def call(self, request: object, timeout: float) -> list[Verdict] | UserError | RewardFault | None:
        """None is a timeout."""
        with suppress(EOFError, OSError):
            self.connection.send(request)
            if self.connection.poll(timeout):
                return self.connection.recv()
            if self._process.poll() is None:
                self._replace()
                return None
        fault = RewardFault(self._death())
        self._replace()
        return fault

    def stop(self) -> None:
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
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-uP", "-c", _SERVE, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # a reward's prints must not mix with a command's output
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=self._guard.pid,
            )
        with suppress(OSError):  # `signature` finds out that it has died
            self.connection.send((self._source, self._plugins, self._kwargs))
        self._loaded = None
        self._running = True

    def _replace(self) -> None:
        with self._lock:
            if not self._running:
                raise RunError("The reward pool was closed during a call.")
            self.stop()
            self.connection.close()
            self._start()

    def _death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=1)
        return f"its process died with status {self._process.returncode}"
