"""An asyncio event loop for synchronous code."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future
from threading import Thread
from typing import Any, Self, TypeVar

T = TypeVar("T")


class EventLoop:
    """Runs coroutines for a synchronous caller. As a context manager, it cancels those that are left at the end.

    With `background=True`, the loop runs all the time on its own thread. Otherwise it runs only while the caller waits,
    in the caller's thread, where a debugger and Ctrl-C work as usual.
    """

    def __init__(self, *, background: bool = False) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread: Thread | None = None
        if background or asyncio._get_running_loop():  # a notebook already runs a loop in the caller's thread
            self._thread = Thread(target=_run_until_stopped, args=(self._loop,), name="event loop", daemon=True)
            self._thread.start()
        else:
            self._loop.set_exception_handler(_report_unless_stopping)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.run(_cancel_other_tasks())
        if self._thread:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        else:
            self._loop.close()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Schedule a coroutine, without waiting for it."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def wait(self, future: Future[T]) -> T:
        """Wait for a coroutine that `start` scheduled, and return its result."""
        if self._thread:
            return future.result()
        return self._loop.run_until_complete(asyncio.wrap_future(future, loop=self._loop))

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine, and return its result."""
        return self.wait(self.start(coroutine))

    def close_after(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        """Run a last coroutine on a background loop, and then close the loop.

        This does not wait, so a finalizer may call it from any thread, even the loop's own.
        """
        self.start(coroutine).add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))


def _report_unless_stopping(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log an exception that nobody awaited, unless it is Ctrl-C or an exit.

    asyncio has raised those to the caller already, and would print their traceback when their task is collected.
    """
    if not isinstance(context.get("exception"), KeyboardInterrupt | SystemExit):
        loop.default_exception_handler(context)


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


async def _cancel_other_tasks() -> None:
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
