"""Timeouts for calls to workers."""

import math
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from threading import Event, Thread
from typing import Any, Self


class Watchdog:
    """Fails the futures that are not done in time.

    It counts its own one-second ticks instead of reading the clock, so time during which the job is suspended does not
    count.
    """

    def __init__(self) -> None:
        self._open: dict[Future[Any], tuple[int, Callable[[], Exception]]] = {}
        self._ticks = 0
        self._closed = Event()
        self._thread = Thread(target=self._run, name="watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        self._expire(math.inf)  # the workers are gone, so fail whatever still waits for them

    def watch(self, future: Future[Any], seconds: float, error: Callable[[], Exception]) -> None:
        """Fail the future with `error()` unless it is done within `seconds`."""
        self._open[future] = self._ticks + math.ceil(seconds), error
        future.add_done_callback(self._open.pop)

    def _run(self) -> None:
        while not self._closed.wait(1):
            self._ticks += 1
            self._expire(self._ticks)

    def _expire(self, now: float) -> None:
        for future, (due, error) in self._open.copy().items():
            if due < now:
                with suppress(InvalidStateError):  # the answer has just come
                    future.set_exception(error())
