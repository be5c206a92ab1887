"""One worker per slot, called in the same way whether it is a Ray actor or lives in this process."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, Protocol, TypeVar

from nemo_rl.distributed.slot import Slot

T = TypeVar("T")


class Worker(Protocol):
    def call(self, method: str, *args: Any) -> Future[Any]:
        """Run a method, after those called before it."""


class LocalWorker:
    """Runs each call at once in the caller's thread, so that a debugger and Ctrl-C work as usual."""

    def __init__(self, instance: object) -> None:
        self._instance = instance

    def call(self, method: str, *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(getattr(self._instance, method)(*args))
        return future


class WorkerGroup:
    def __init__(self, workers: Sequence[Worker], slots: Sequence[Slot]) -> None:
        self.workers, self.slots = list(workers), list(slots)

    def __len__(self) -> int:
        return len(self.workers)

    def call(self, method: str, *args: Any) -> list[Any]:
        """Run the same call on every rank and return the results in rank order."""
        return self.map(method, lambda rank: args)

    def map(self, method: str, arguments: Callable[[int], Sequence[Any]]) -> list[Any]:
        """Like `call`, with each rank's own arguments."""
        return gather([worker.call(method, *arguments(rank)) for rank, worker in enumerate(self.workers)])


def gather(futures: Sequence[Future[T]]) -> list[T]:
    """All results, or the first failure as soon as there is one: the other ranks may wait for that one for ever."""
    finished, _ = wait(futures, return_when=FIRST_EXCEPTION)
    for future in finished:
        future.result()
    return [future.result() for future in futures]
