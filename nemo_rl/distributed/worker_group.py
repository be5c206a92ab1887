"""Worker groups: one worker per slot, called in the same way whether it is a Ray actor or an object in this process."""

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

_DEATH_REPORT_SECONDS = 2  # how long Ray may take to report a death that other ranks have already noticed


class Worker(Protocol):
    """The driver's handle on one worker."""

    def call(self, method: str, *args: Any) -> Future[Any]:
        """Call a method of the worker. Calls run in the order in which they are made."""

    def stop(self) -> None:
        """Kill the worker's process, whatever it is doing."""


class LocalWorker:
    """A worker in this process.

    It runs each call at once in the caller's thread, so a debugger and Ctrl-C work as usual.
    """

    def __init__(self, instance: object) -> None:
        self._instance = instance

    def call(self, method: str, *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with label(name_of(method, args)):
            future.set_result(getattr(self._instance, method)(*args))
        return future

    def stop(self) -> None:
        """Do nothing, because it has no process of its own."""


class WorkerGroup:
    """The workers of one role, in rank order.

    Attributes:
        workers: A handle on each worker.
        slots: Each worker's rank and device.
        restart: Starts a new group in the same slots. It is None for a worker in the driver's process.
        instruments: For each worker process, a function that calls a method of its `Instruments`.
    """

    def __init__(
        self,
        workers: Sequence[Worker],
        slots: Sequence[Slot],
        restart: Callable[[], "WorkerGroup"] | None = None,
        instruments: Sequence[Callable[..., Future[Any]]] = (),
    ) -> None:
        self.workers = list(workers)
        self.slots = list(slots)
        self.restart = restart
        self.instruments = instruments

    def __len__(self) -> int:
        return len(self.workers)

    def call(self, method: str, *args: Any) -> list[Any]:
        """Run the same call on every rank and return the results in rank order."""
        return self.map(method, lambda rank: args)

    def map(self, method: str, arguments: Callable[[int], Sequence[Any]]) -> list[Any]:
        """Call a method on every rank with `arguments(rank)`, and return the results in rank order."""
        start = time.perf_counter()
        futures = []
        for rank, worker in enumerate(self.workers):
            args = arguments(rank)
            futures.append(worker.call(method, *args))
        results = gather(futures)
        log.debug("%s took %.3f s on %d workers", name_of(method, args), time.perf_counter() - start, len(self))
        return results

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()


def name_of(method: str, args: Sequence[Any]) -> str:
    """Return a call's name for logs and profiles, such as "run policy train"."""
    return " ".join([method, *(name for name in args[:2] if isinstance(name, str))])


def gather(futures: Sequence[Future[T]]) -> list[T]:
    """Return all results, or raise as soon as one call fails, since the other ranks may wait for that one for ever."""
    finished, _ = wait(futures, return_when=FIRST_EXCEPTION)
    errors = _errors_of(futures, finished)
    if errors and all(type(error) is WorkerFault for error in errors):
        # A lost connection may only be the result of another rank's death or error, so wait briefly for the cause.
        finished, _ = wait(futures, _DEATH_REPORT_SECONDS)
        errors += _errors_of(futures, finished)
    if errors:
        raise min(errors, key=_root_cause_first)
    return [future.result() for future in futures]


def _errors_of(futures: Sequence[Future[T]], finished: set[Future[T]]) -> list[BaseException]:
    outcomes = [future.exception() for future in futures if future in finished]
    return [error for error in outcomes if error]


def _root_cause_first(error: BaseException) -> int:
    """Order errors by how likely they are to be the cause of the others."""
    if type(error) is WorkerLost:
        return 0
    if type(error) is WorkerFault:
        return 2
    return 1
