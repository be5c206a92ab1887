"""Feeding one copy of the engine with requests."""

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
from nemo_rl.models.generation.interface import Progress, Request
from nemo_rl.models.generation.response import Response

log = logging.getLogger("nemo_rl")

ATTEMPTS = 3


class Replica:
    """Responses that come in one turn of the event loop enter the engine together and in order, which makes a
    synchronous run repeatable. It starts paused."""

    def __init__(self, ranks: Sequence[Worker], capacity: int, give_up: Callable[[Exception, int], None]) -> None:
        """`give_up` gets an error that trying again cannot mend, and how many there were in a row."""
        self._ranks, self._capacity, self._give_up = ranks, capacity, give_up
        self._closed_by: Exception | None = None
        self._queue: deque[Response] = deque()
        self._running: dict[int, Response] = {}
        self._abandoned: set[int] = set()
        self._keys = itertools.count()
        self._version: int | None = None
        self._pump: asyncio.Task[None] | None = None
        self._failures = 0
        self.busy_seconds = 0.0

    @property
    def load(self) -> int:
        return len(self._queue) + len(self._running)

    def submit(self, response: Response) -> None:
        if self._closed_by:
            response.fail(self._closed_by)
        else:
            self._queue.append(response)
            self._prime()

    def close(self, error: Exception) -> None:
        """Fail the open responses and all to come: an engine's error must never look like a response."""
        self._version, self._closed_by = None, error
        self._take_back()
        while self._queue:
            self._queue.popleft().fail(error)

    async def pause(self) -> None:
        """Take back the open responses, with all the tokens that they have."""
        version = self._version
        self._version = None
        if self._pump:
            await self._pump
        if self._running and version is not None:
            # An ending is reported at once, so dropping the tokens that wait for a report would favour endings.
            try:
                self._extend(await self._call("interrupt"), version)
            except Exception as error:
                self._recover(error)
            self._drop_ended()
        for response in self._running.values():
            response.interrupt()
        self._take_back()

    async def resume(self, version: int) -> None:
        self._version = version
        self._prime()

    def _prime(self) -> None:
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while (version := self._version) is not None and self.load:
            start = time.perf_counter()
            try:
                self._extend(await self._advance(), version)
            except Exception as error:
                self._recover(error)
            self.busy_seconds += time.perf_counter() - start
            await asyncio.sleep(0)  # an engine in this process never yields
            self._drop_ended()

    async def _advance(self) -> dict[int, Progress]:
        requests: list[Request] = []
        while self._queue and len(self._running) < self._capacity:
            if not (response := self._queue.popleft()).result.done():
                requests.append(response.request(next(self._keys)))
                self._running[requests[-1].id] = response
        abandoned, self._abandoned = self._abandoned, set()
        return await self._call("advance", requests, abandoned)

    async def _call(self, method: str, *args: Any) -> dict[int, Progress]:
        calls = [asyncio.wrap_future(rank.call(method, *args)) for rank in self._ranks]
        return (await asyncio.gather(*calls))[0]

    def _extend(self, gained: dict[int, Progress], version: int) -> None:
        for key, progress in gained.items():
            response = self._running.get(key)
            if not response or response.result.done():
                continue
            response.extend(progress, version)
            if response.result.done():
                self._failures = 0
            elif progress.finished:  # only its opening has
                self._queue.appendleft(self._running.pop(key))

    def _drop_ended(self) -> None:
        """The engine does not know of a stop string or a cancellation."""
        for key in [key for key, response in self._running.items() if response.result.done()]:
            del self._running[key]
            self._abandoned.add(key)

    def _take_back(self) -> None:
        self._queue.extendleft(reversed(self._running.values()))
        self._abandoned.update(self._running)
        self._running = {}

    def _recover(self, error: Exception) -> None:
        """Start the open responses again, if the engine can go on."""
        if self._closed_by:
            return
        suspects = [response for response in self._running.values() if response.expendable]
        self._failures += not suspects
        for response in self._running.values():
            response.restart()
            response.retries += 1
        for response in suspects:
            response.fail(RunError("the engine failed while it sampled for this request"))
        self._take_back()
        # After one of several ranks has failed, the others may wait for it for ever.
        if self._failures < ATTEMPTS and len(self._ranks) == 1 and not isinstance(error, WorkerLost):
            log.warning("Sampling failed, and is tried again: %s", str(error).partition("\n")[0])
        else:
            self._give_up(error, self._failures)
