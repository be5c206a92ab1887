"""The engines as a rollout sees them: one awaitable call per sample."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from nemo_rl.distributed.residency import Residency
from nemo_rl.distributed.worker_group import Worker, WorkerGroup
from nemo_rl.errors import RunError
from nemo_rl.models.generation.interface import Completion, Request, Sampling

log = logging.getLogger("nemo_rl")

ATTEMPTS = 3


class Generation:
    def __init__(self, workers: WorkerGroup, residency: Residency) -> None:
        self._workers = workers
        self._residency = residency
        self._replicas = [_Replica(worker) for worker in workers.workers]
        self._ids = itertools.count()
        self.awake = False

    async def generate(self, tokens: Sequence[int], sampling: Sampling, seed: int, group: int) -> Completion:
        """Sample one response. A group goes to one replica, which computes its prompt once."""
        request = Request(next(self._ids), tuple(tokens), sampling, seed)
        return await self._replicas[group % len(self._replicas)].generate(request)

    def load_weights(self, buckets: Iterable[Any], version: int) -> None:
        """Wake every replica with new weights. None serves unless it has received them all."""
        self._residency.claim(self)
        self._workers.call("begin_load")
        for bucket in buckets:
            self._workers.call("load", bucket)
        self._workers.call("finish_load", version)
        self.awake = True

    def release(self) -> None:
        self._workers.call("sleep")
        self.awake = False


class _Replica:
    """Drives one engine. Requests made in one turn of the event loop enter it together and in order, which makes
    a synchronous run repeatable."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._waiting: dict[int, tuple[Request, asyncio.Future[Completion]]] = {}
        self._unsent: list[Request] = []
        self._aborted: set[int] = set()
        self._pump: asyncio.Task[None] | None = None
        self._retries: Counter[int] = Counter()

    async def generate(self, request: Request) -> Completion:
        result: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._waiting[request.id] = request, result
        self._unsent.append(request)
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        try:
            return replace(await result, retries=self._retries[request.id])
        except BaseException:
            self._aborted.add(request.id)
            raise
        finally:
            del self._waiting[request.id], self._retries[request.id]

    async def _run(self) -> None:
        failures = 0
        while self._waiting:
            requests = [request for request in self._unsent if request.id in self._waiting]
            aborted, self._unsent, self._aborted = self._aborted, [], set()
            try:
                finished = await asyncio.wrap_future(self._worker.call("advance", requests, aborted))
            except Exception as error:
                failures += 1
                self._recover(error, give_up=failures >= ATTEMPTS)
            else:
                for key, completion in finished.items():
                    if key in self._waiting and not (result := self._waiting[key][1]).done():
                        result.set_result(completion)
                        failures = 0
            await asyncio.sleep(0)  # the finished requests' owners leave `_waiting`

    def _recover(self, error: Exception, *, give_up: bool) -> None:
        """Start the open requests again, or fail them: an engine's error must never look like a response."""
        pending = [(request, result) for request, result in self._waiting.values() if not result.done()]
        if give_up:
            failure = RunError(f"sampling failed {ATTEMPTS} times in a row: {error}")
            failure.__cause__ = error
            for _, result in pending:
                result.set_exception(failure)
            return
        log.warning("Sampling failed, and is tried again: %s", str(error).partition("\n")[0])
        self._unsent = [request for request, _ in pending]
        self._aborted |= self._waiting.keys()
        self._retries.update(request.id for request in self._unsent)
