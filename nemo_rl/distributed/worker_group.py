"""One worker per slot, called in the same way whether it is a Ray actor or lives in this process."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Worker(Protocol):
    def call(self, method: str, *args: Any) -> Future[Any]:
        """Run a method, after those called before it."""

    def hold(self, method: str, *args: Any) -> tuple[Future[Any], Any]:
        """Run a method that returns (answer, payload). The answer comes back. The payload stays where it is, and
        its handle stands for it as an argument to any worker, so that it never passes through the driver."""


class LocalWorker:
    """Runs each call at once in the caller's thread, so that a debugger and Ctrl-C work as usual."""

    def __init__(self, instance: object) -> None:
        self._instance = instance

    def call(self, method: str, *args: Any) -> Future[Any]:
        return _done(getattr(self._instance, method)(*args))

    def hold(self, method: str, *args: Any) -> tuple[Future[Any], Any]:
        answer, payload = self.call(method, *args).result()
        return _done(answer), payload


class WorkerGroup:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = list(workers)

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


def _done(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future
