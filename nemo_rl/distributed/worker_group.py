"""One worker per slot, called in the same way whether it is a Ray actor or lives in this process."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, Protocol, TypeVar

from nemo_rl.distributed.faults import WorkerFault, WorkerLost
from nemo_rl.distributed.instruments import label
from nemo_rl.distributed.slot import Slot

log = logging.getLogger("nemo_rl")

T = TypeVar("T")

_NEWS_SECONDS = 2  # in which Ray reports a death that other ranks have felt already


class Worker(Protocol):
    def call(self, method: str, *args: Any) -> Future[Any]:
        """Run a method, after those called before it."""

    def stop(self) -> None:
        """End its process, whatever that is doing."""


class LocalWorker:
    """Runs each call at once in the caller's thread, so that a debugger and Ctrl-C work as usual."""

    def __init__(self, instance: object) -> None:
        self._instance = instance

    def call(self, method: str, *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with label(name_of(method, args)):
            future.set_result(getattr(self._instance, method)(*args))
        return future

    def stop(self) -> None:
        """It has no process of its own."""


class WorkerGroup:
    def __init__(
        self,
        workers: Sequence[Worker],
        slots: Sequence[Slot],
        again: Callable[[], "WorkerGroup"] | None = None,
        instruments: Sequence[Callable[..., Future[Any]]] = (),
    ) -> None:
        """Where workers are processes, `again` starts new ones in the same slots, and `instruments` measure each."""
        self.workers, self.slots, self.again, self.instruments = list(workers), list(slots), again, instruments

    def __len__(self) -> int:
        return len(self.workers)

    def call(self, method: str, *args: Any) -> list[Any]:
        """Run the same call on every rank and return the results in rank order."""
        return self.map(method, lambda rank: args)

    def map(self, method: str, arguments: Callable[[int], Sequence[Any]]) -> list[Any]:
        """Like `call`, with each rank's own arguments."""
        start = time.perf_counter()
        results = gather([worker.call(method, *(given := arguments(rank))) for rank, worker in enumerate(self.workers)])
        name = name_of(method, given)
        log.debug("%s took %.3f s on %d workers", name, time.perf_counter() - start, len(self))
        return results

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()


def name_of(method: str, args: Sequence[Any]) -> str:
    """With the role and what it is to do, where a call has those."""
    return " ".join([method, *(name for name in args[:2] if isinstance(name, str))])


def gather(futures: Sequence[Future[T]]) -> list[T]:
    """All results, or the first failure as soon as there is one: the other ranks may wait for that one for ever."""
    finished, _ = wait(futures, return_when=FIRST_EXCEPTION)
    errors = [error for future in futures if future in finished and (error := future.exception())]
    if errors and all(type(error) is WorkerFault for error in errors):  # perhaps only an echo of the cause
        finished, _ = wait(futures, _NEWS_SECONDS)
        errors += [error for future in futures if future in finished and (error := future.exception())]
    if errors:
        raise min(errors, key=lambda error: (type(error) is WorkerFault, type(error) is not WorkerLost))
    return [future.result() for future in futures]
