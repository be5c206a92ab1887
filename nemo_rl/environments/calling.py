"""Calling what may block or take long, without holding up another episode."""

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


async def together(jobs: Iterable[Job[T]]) -> list[T]:
    """The first error cancels the rest."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Background:
    """Where connections and queues live. The episodes' own loop begins with the engines, and ends with them."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    @cached_property
    def loop(self) -> EventLoop:
        return self._stack.enter_context(EventLoop(background=True))

    async def call(self, job: Job[T]) -> T:
        return await asyncio.wrap_future(Context().run(self.loop.start, job))  # away from the caller's clocks

    async def wait_for(self, job: Job[T]) -> T:
        """For a job with a time limit of its own, which the episode's clock does not count."""
        with paused():
            return await self.call(job)

    def try_out(self, job: Job[T]) -> T:
        """Before the run, when a service that fails has been named wrongly."""
        try:
            return self.loop.run(job)
        except ServiceError as error:
            raise UserError(str(error)) from error

    def at_the_end(self, close: Callable[[], Job[Any]]) -> None:
        loop = self.loop
        self._stack.callback(lambda: loop.run(close()))


class Caller:
    """Awaits a function that is async, and gives any other a thread."""

    def __init__(self, most: int, background: Background) -> None:
        self._most, self._background = most, background
        self._seats: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return await self._call(partial(function, *args, **kwargs), inspect.iscoroutinefunction(function))

    async def call_custom(self, custom: Custom, where: str, /, *, apart: bool = False, **inputs: Any) -> Any:
        """`apart` is for a function that waits for the episodes' loop, and so must never block it."""
        call, is_async = partial(custom.unblamed, **inputs), inspect.iscoroutinefunction(custom.function)
        with custom.code.blamed(f"{custom.key}, on {where}"):
            return await self._call(call, is_async, apart)

    async def _call(self, call: Callable[[], Any], is_async: bool, apart: bool = False) -> Any:
        seats = self._seats.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self._most))
        with paused():
            await seats.acquire()
        try:
            result = call() if is_async else await _in_a_thread(call)
            if not inspect.iscoroutine(result):
                return result
            return await (self._background.call(result) if apart else result)
        finally:
            seats.release()


async def _in_a_thread(call: Callable[[], T]) -> T:
    """A daemon, which an executor's threads are not: a call that never returns must not keep the run from ending."""
    future: Future[T] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except (StopIteration, SystemExit) as error:  # which asyncio cannot hand on
                future.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                future.set_exception(error)

    Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(future)
