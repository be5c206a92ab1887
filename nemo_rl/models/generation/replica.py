"""The driver's request queue for one engine replica."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from nemo_rl.distributed.faults import WorkerLost
from nemo_rl.distributed.worker_group import Worker
from nemo_rl.errors import RunError
from nemo_rl.models.generation.interface import Request
from nemo_rl.models.generation.report import Report
from nemo_rl.models.generation.response import Response

log = logging.getLogger("nemo_rl")

ATTEMPTS = 3  # failures in a row before the replica gives up

_LEAST_SECONDS_PER_CALL = 0.1
_MOST_CALLS_PER_SECOND = 500  # to all replicas together


def seconds_per_call(num_replicas: int) -> float:
    """Return for how long a replica samples in one call. New requests, results and weights wait for the call to end.

    An engine idles between two calls, so in a large cluster they last longer, or the driver could not keep up.
    """
    return max(_LEAST_SECONDS_PER_CALL, num_replicas / _MOST_CALLS_PER_SECOND)


class Replica:
    """Feeds responses to one engine replica, and collects their tokens. It starts paused.

    Responses that are submitted in one turn of the event loop enter the engine together and in order, which makes a
    synchronous run repeatable.
    """

    def __init__(
        self, ranks: Sequence[Worker], capacity: int, seconds: float, give_up: Callable[[Exception, int], None]
    ) -> None:
        """Each call samples for `seconds`.

        `give_up` is called with an error that a retry cannot fix, and the number of failures in a row.
        """
        self._seconds = seconds
        self._ranks = ranks
        self._capacity = capacity
        self._give_up = give_up
        self._fatal_error: Exception | None = None
        self._queue: deque[Response] = deque()
        self._running: dict[int, Response] = {}
        self._abandoned: set[int] = set()  # requests to abort in the next call to the engine
        self._owes_an_abort = False  # whether that call is due even if there is nothing to sample
        self._request_ids = itertools.count()
        self._version: int | None = None  # of the weights, or None while paused
        self._task: asyncio.Task[None] | None = None
        self._consecutive_failures = 0
        self.busy_seconds = 0.0

    @property
    def load(self) -> int:
        """The number of responses that are queued or running."""
        return len(self._queue) + len(self._running)

    def submit(self, response: Response, *, goes_first: bool = False) -> None:
        """Queue a response for sampling. Of those that go first, the newest leads, as its context is still cached."""
        if self._fatal_error:
            response.fail(self._fatal_error)
            return
        if goes_first:
            self._queue.appendleft(response)
        else:
            self._queue.append(response)
        self._ensure_running()

    def close(self, error: Exception) -> None:
        """Fail all unfinished and future responses, so that an engine's error is never mistaken for a response."""
        self._version = None
        self._fatal_error = error
        self._requeue_running()
        while self._queue:
            self._queue.popleft().fail(error)

    async def pause(self) -> None:
        """Stop sampling, and put the running responses back in the queue with the tokens that they have."""
        version = self._version
        self._version = None
        if self._task:
            await self._task
        if self._running and version is not None:
            # A worker reports a finished response at once, but holds the others' tokens back. Dropping those would bias
            # responses towards ending, so fetch them.
            try:
                self._extend(await self._call("interrupt"), version)
            except Exception as error:
                self._recover(error)
            self._drop_finished()
        for response in self._running.values():
            response.interrupt()
        self._requeue_running()

    async def resume(self, version: int) -> None:
        """Continue sampling, with the weights of `version`."""
        self._version = version
        self._ensure_running()

    def _ensure_running(self) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while (version := self._version) is not None and (self.load or self._owes_an_abort):
            start = time.perf_counter()
            try:
                self._extend(await self._advance(), version)
            except Exception as error:
                self._recover(error)
            self.busy_seconds += time.perf_counter() - start
            await asyncio.sleep(0)  # an in-process engine never yields to the event loop
            self._drop_finished()

    async def _advance(self) -> dict[int, Report]:
        """Send new and abandoned requests to the engine, let it sample briefly, and return its reports."""
        requests: list[Request] = []
        while self._queue and len(self._running) < self._capacity:
            response = self._queue.popleft()
            if response.result.done():  # it was cancelled while it waited
                continue
            request = response.request(next(self._request_ids))
            requests.append(request)
            self._running[request.id] = response
        abandoned = self._abandoned
        self._abandoned = set()
        self._owes_an_abort = False
        return await self._call("advance", requests, abandoned, self._seconds)

    async def _call(self, method: str, *args: Any) -> dict[int, Report]:
        """Call a method on every rank, and return rank 0's result."""
        calls = [asyncio.wrap_future(rank.call(method, *args)) for rank in self._ranks]
        if len(calls) == 1:  # gathering would double the cost of a call
            return await calls[0]
        return (await asyncio.gather(*calls))[0]

    def _extend(self, new_tokens: dict[int, Report], version: int) -> None:
        for key, report in new_tokens.items():
            response = self._running.get(key)
            if not response or response.result.done():
                continue
            response.extend(report, version)
            if response.result.done():
                self._consecutive_failures = 0
            elif report.finished:  # only the request for its first token has finished
                self._queue.appendleft(self._running.pop(key))

    def _drop_finished(self) -> None:
        """Abandon the requests that ended by a stop string or a cancellation, which the engine cannot see."""
        for key in [key for key, response in self._running.items() if response.result.done()]:
            response = self._running.pop(key)
            self._abandoned.add(key)
            if response.expendable:  # no other request may follow it, and a server would sample on until one does
                self._owes_an_abort = True

    def _requeue_running(self) -> None:
        self._queue.extendleft(reversed(self._running.values()))
        self._abandoned.update(self._running)
        self._running = {}

    def _recover(self, error: Exception) -> None:
        """After an engine error, restart the running responses, or give up if the engine cannot go on."""
        if self._fatal_error:
            return
        expendable_responses = [response for response in self._running.values() if response.expendable]
        if not expendable_responses:  # an expendable request may be the cause, and must not end the run
            self._consecutive_failures += 1
        for response in self._running.values():
            response.restart()
            response.retries += 1
        for response in expendable_responses:
            response.fail(RunError("the engine failed while it sampled for this request"))
        self._requeue_running()
        # After one of several ranks has failed, the others may wait for it for ever, so only a single rank is retried.
        if self._consecutive_failures < ATTEMPTS and len(self._ranks) == 1 and not isinstance(error, WorkerLost):
            log.warning("Sampling failed and will be retried: %s", str(error).partition("\n")[0])
        else:
            self._give_up(error, self._consecutive_failures)
