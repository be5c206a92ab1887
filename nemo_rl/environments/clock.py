"""A time limit that stands still during waits which the policy did not cause."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar

# An engine in this process can hold the event loop for seconds. A result that came meanwhile is taken first.
_GRACE = 0.05
_running: ContextVar[tuple["Clock", ...]] = ContextVar("clocks", default=())


class OutOfTime(Exception):
    pass


class Clock:
    def __init__(self, seconds: float) -> None:
        self._left, self._pauses = seconds, 0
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
            self._alarm = loop.call_later(self._left, lambda: limit.reschedule(loop.time() + _GRACE))

    def _stop(self) -> None:
        if self._alarm:
            self._left = self._alarm.when() - asyncio.get_running_loop().time()
            self._alarm.cancel()
            self._alarm = None


@contextmanager
def paused() -> Iterator[None]:
    """Every clock that the caller runs under."""
    with ExitStack() as stack:
        for clock in _running.get():
            stack.enter_context(clock.paused())
        yield
