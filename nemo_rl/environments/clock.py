"""A time limit that stands still during waits which the policy did not cause."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar

# An engine in this process holds the event loop for seconds at a time. Time is charged in slices, and a late one
# costs no more than a punctual one.
_SLICES = 100
_running: ContextVar[tuple["Clock", ...]] = ContextVar("clocks", default=())


class OutOfTime(Exception):
    pass


class Clock:
    def __init__(self, seconds: float) -> None:
        self._left, self._slice, self._pauses = seconds, seconds / _SLICES, 0
        self._limit: asyncio.Timeout | None = None
        self._alarm: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The time of all such blocks adds up."""
        limit, outer = asyncio.timeout(None), _running.set((*_running.get(), self))
        try:
            async with limit:
                self._limit = limit
                self._start()
                yield
        except TimeoutError:
            if limit.expired():
                raise OutOfTime from None
            raise
        finally:
            self._stop()
            self._limit = None
            _running.reset(outer)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        self._stop()
        try:
            yield
        finally:
            self._pauses -= 1
            self._start()

    def _start(self) -> None:
        if (limit := self._limit) and not self._pauses and limit.when() is None:
            loop = asyncio.get_running_loop()
            if self._left > 0:
                self._alarm = loop.call_later(self._slice, self._tick)
            else:
                limit.reschedule(loop.time())

    def _stop(self) -> None:
        if self._alarm:
            self._left -= self._slice - max(0.0, self._alarm.when() - asyncio.get_running_loop().time())
            self._alarm.cancel()
            self._alarm = None

    def _tick(self) -> None:
        self._stop()
        self._start()


@contextmanager
def paused() -> Iterator[None]:
    """Every clock that the caller runs under."""
    with ExitStack() as stack:
        for clock in _running.get():
            stack.enter_context(clock.paused())
        yield
