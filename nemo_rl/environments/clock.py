"""A time limit that stands still during waits which the policy did not cause."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar

# An engine in this process can block the event loop for seconds, which must not count against an episode. So time is
# charged in slices, and a slice whose timer fires late costs no more than any other.
_SLICES = 100
_running: ContextVar[tuple["Clock", ...]] = ContextVar("clocks", default=())


class OutOfTime(Exception):
    """A clock has run out."""


class Clock:
    """A budget of seconds, which the blocks under `running` use up."""

    def __init__(self, seconds: float) -> None:
        self._seconds_left = seconds
        self._slice = seconds / _SLICES
        self._pauses = 0  # how many `paused` blocks are open
        self._timeout: asyncio.Timeout | None = None
        self._timer: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Charge the block's time to this clock. If that runs out, cancel the block and raise OutOfTime."""
        timeout = asyncio.timeout(None)
        token = _running.set((*_running.get(), self))
        try:
            async with timeout:
                self._timeout = timeout
                self._start()
                yield
        except TimeoutError:
            if timeout.expired():
                raise OutOfTime from None
            raise
        finally:
            self._stop()
            self._timeout = None
            _running.reset(token)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop this clock for the block."""
        self._pauses += 1
        self._stop()
        try:
            yield
        finally:
            self._pauses -= 1
            self._start()

    def _start(self) -> None:
        """Begin a slice, or end the running block if no time is left."""
        if self._timeout is None or self._pauses or self._timeout.when() is not None:
            return
        loop = asyncio.get_running_loop()
        if self._seconds_left > 0:
            self._timer = loop.call_later(self._slice, self._next_slice)
        else:
            self._timeout.reschedule(loop.time())

    def _stop(self) -> None:
        """Charge the part of the current slice that has passed."""
        if self._timer:
            unused = max(0.0, self._timer.when() - asyncio.get_running_loop().time())
            self._seconds_left -= self._slice - unused
            self._timer.cancel()
            self._timer = None

    def _next_slice(self) -> None:
        self._stop()
        self._start()


@contextmanager
def paused() -> Iterator[None]:
    """Stop every clock that the caller runs under, for the block."""
    with ExitStack() as stack:
        for clock in _running.get():
            stack.enter_context(clock.paused())
        yield
