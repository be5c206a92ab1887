"""`add`, `abort` and `step` for an engine whose server answers each request with a stream of tokens."""

import asyncio
import queue
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from nemo_rl.errors import RunError
from nemo_rl.models.generation.interface import Progress, Request
from nemo_rl.models.generation.remote.http import ServerClient

Tokens = AsyncGenerator[tuple[list[int], list[float]], None]  # yields new tokens and their log-probs

_STEP_WAIT_SECONDS = 0.02  # how long a step waits for new tokens


class Streams:
    """The base of the HTTP engines. It reads one stream per request, and `step` collects what has arrived.

    `sample` asks the server for a request's tokens, and aborts the request when its generator is closed.
    """

    def __init__(self, http: ServerClient, sample: Callable[[Request], Tokens]) -> None:
        self._http = http
        self._sample = sample
        self._unfinished: set[int] = set()
        self._updates: queue.SimpleQueue[tuple[int, Progress | Exception]] = queue.SimpleQueue()
        # Only the thread of `http` may use these two.
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._prefilling: dict[tuple[int, ...], asyncio.Event] = {}

    def add(self, request: Request) -> None:
        self._unfinished.add(request.id)
        self._http.wait(self._start(request))

    def abort(self, ids: set[int]) -> None:
        ids = ids & self._unfinished
        if ids:
            self._unfinished -= ids
            self._http.wait(self._cancel(ids))

    def step(self) -> dict[int, Progress]:
        updates = []
        with suppress(queue.Empty):
            updates.append(self._updates.get(timeout=_STEP_WAIT_SECONDS if self._unfinished else 0))
        updates += [self._updates.get() for _ in range(self._updates.qsize())]
        merged: dict[int, Progress] = {}
        for key, item in updates:
            if key not in self._unfinished:
                continue
            if isinstance(item, Exception):
                self.abort(set(self._unfinished))  # raising loses the other requests' tokens of this step
                raise item
            merged[key] = merged[key].followed_by(item) if key in merged else item
        self._unfinished -= {key for key, progress in merged.items() if progress.finished}
        return merged

    async def _start(self, request: Request) -> None:
        task = self._tasks[request.id] = asyncio.create_task(self._run(request))
        task.add_done_callback(lambda _: self._tasks.pop(request.id))

    async def _cancel(self, ids: set[int]) -> None:
        tasks = [self._tasks[key] for key in ids & self._tasks.keys()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _run(self, request: Request) -> None:
        # A server would compute each of several equal prompts that arrive together. So the others wait until the first
        # has a token, and its prompt is in the prefix cache.
        prefilled = asyncio.Event()
        first = self._prefilling.setdefault(tuple(request.tokens), prefilled)
        try:
            if first is not prefilled:
                await first.wait()
            await self._read(request, prefilled)
        except Exception as error:
            self._updates.put((request.id, error))
        finally:
            if first is prefilled:
                prefilled.set()
                del self._prefilling[tuple(request.tokens)]

    async def _read(self, request: Request, prefilled: asyncio.Event) -> None:
        sampling = request.sampling
        count = 0
        last = None
        async with aclosing(self._sample(request)) as stream:
            async for tokens, logprobs in stream:
                prefilled.set()
                count += len(tokens)
                if count == sampling.max_new_tokens or tokens[-1] in sampling.stop_tokens:
                    last = Progress(tokens, logprobs, True)  # reported only when the server has ended the stream
                else:
                    self._updates.put((request.id, Progress(tokens, logprobs, False)))
        if last is None or count > sampling.max_new_tokens:
            raise RunError(
                f"{self._http.name} ended a request after {count} of {sampling.max_new_tokens} tokens, without a stop "
                "token. Its cache may be too small for policy.max_seq_len, or something else may have aborted it."
            )
        self._updates.put((request.id, last))
