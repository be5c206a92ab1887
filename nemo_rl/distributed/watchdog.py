"""Failing the calls that get no answer."""

import math
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from threading import Event, Thread
from typing import Any, Self


class Watchdog:
    """It counts its own ticks, not the clock's, so that the time for which a job is suspended does not count."""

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
        self._expire(math.inf)  # nobody may go on waiting for workers that have gone

    def watch(self, future: Future[Any], seconds: float, error: Callable[[], Exception]) -> None:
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
