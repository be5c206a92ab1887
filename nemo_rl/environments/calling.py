"""Calling functions that may block or take long, without holding up other episodes."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from contextvars import Context
from functools import cached_property, partial
from threading import Thread
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.environments.clock import paused
from nemo_rl.errors import ServiceError, UserError
from nemo_rl.user_code import Custom

T = TypeVar("T")
Job = Coroutine[Any, Any, T]


async def gather_or_cancel(jobs: Iterable[Job[T]]) -> list[T]:
    """Run coroutines concurrently and return their results. Unlike `asyncio.gather`, an error cancels the rest."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Background:
    """An event loop on a thread of its own, for connections and queues that last for the whole run.

    The episodes' loop cannot hold them, because it starts and ends with the engines.
    """

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    @cached_property
    def loop(self) -> EventLoop:
        return self._stack.enter_context(EventLoop(background=True))

    async def call(self, job: Job[T]) -> T:
        """Run a job on the background loop, and wait for it from another loop."""
        # In an empty context, so that the job cannot pause the caller's clocks from the wrong thread.
        return await asyncio.wrap_future(Context().run(self.loop.start, job))

    async def wait_for(self, job: Job[T]) -> T:
        """Like `call`, for a job with a time limit of its own. The episode's clock stands still meanwhile."""
        with paused():
            return await self.call(job)

    def try_out(self, job: Job[T]) -> T:
        """Try a service before the run. A failure at this point is reported as a mistake in the config."""
        try:
            return self.loop.run(job)
        except ServiceError as error:
            raise UserError(str(error)) from error

    def at_the_end(self, close: Callable[[], Job[Any]]) -> None:
        """Have `close` run on the background loop before that ends."""
        loop = self.loop
        self._stack.callback(lambda: loop.run(close()))


class Caller:
    """Calls the user's functions from an event loop: it awaits an async one, and gives any other a thread."""

    def __init__(self, max_concurrent: int, background: Background) -> None:
        self._max_concurrent = max_concurrent
        self._background = background
        # A semaphore works on one loop only, and the episodes get a new loop when the engines restart.
        self._semaphores: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function with these arguments, and let its errors pass."""
        return await self._call(partial(function, *args, **kwargs), inspect.iscoroutinefunction(function))

    async def call_custom(self, custom: Custom, where: str, /, *, apart: bool = False, **inputs: Any) -> Any:
        """Call the user's function with the inputs that it names. An error names its key and the row at `where`.

        With `apart`, an async function runs on the background loop. An agent needs that: it waits for the episodes'
        loop, and would deadlock if it blocked that loop.
        """
        is_async = inspect.iscoroutinefunction(custom.function)
        with custom.code.blamed(f"{custom.key}, on {where}"):
            return await self._call(partial(custom.unblamed, **inputs), is_async, apart)

    async def _call(self, call: Callable[[], Any], is_async: bool, apart: bool = False) -> Any:
        semaphore = self._semaphores.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self._max_concurrent))
        with paused():
            await semaphore.acquire()
        try:
            result = call() if is_async else await _in_a_thread(call)
            if not inspect.iscoroutine(result):
                return result
            if apart:
                return await self._background.call(result)
            return await result
        finally:
            semaphore.release()


async def _in_a_thread(call: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but on a daemon thread, so that a call that hangs cannot keep the run from ending."""
    future: Future[T] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except (StopIteration, SystemExit) as error:  # asyncio cannot pass these on
                future.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                future.set_exception(error)

    Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(future)
