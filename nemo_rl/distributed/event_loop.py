"""An event loop for code that is not itself asynchronous."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future
from threading import Thread
from typing import Any, Self, TypeVar

T = TypeVar("T")


class EventLoop:
    """In the `background` it runs all the time, on a thread of its own. Otherwise it runs while the caller waits, in
    the caller's thread, where a debugger and Ctrl-C work as usual."""

    def __init__(self, *, background: bool = False) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread: Thread | None = None
        if background or asyncio._get_running_loop():  # a notebook's own loop has the caller's thread
            self._thread = Thread(target=self._loop.run_forever, name="event loop", daemon=True)
            self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.run(_cancel_the_rest())
        if self._thread:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._loop.close()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def wait(self, future: Future[T]) -> T:
        if self._thread:
            return future.result()
        return self._loop.run_until_complete(asyncio.wrap_future(future, loop=self._loop))

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.wait(self.start(coroutine))


async def _cancel_the_rest() -> None:
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
