"""The requests of an engine whose server answers each with a stream."""

import asyncio
import queue
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from nemo_rl.errors import RunError
from nemo_rl.models.generation.interface import Progress, Request
from nemo_rl.models.generation.remote.http import Http

Tokens = AsyncGenerator[tuple[list[int], list[float]], None]  # new ones, and their log-probs

_MOMENT = 0.02  # seconds that a step waits for news


class Streams:
    """`sample` asks the server for a request's tokens, and has it stop when the generator is closed."""

    def __init__(self, http: Http, sample: Callable[[Request], Tokens]) -> None:
        self._http, self._sample = http, sample
        self._live: set[int] = set()
        self._news: queue.SimpleQueue[tuple[int, Progress | Exception]] = queue.SimpleQueue()
        # These two belong to the thread of `http`.
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._computing: dict[tuple[int, ...], asyncio.Event] = {}

    def add(self, request: Request) -> None:
        self._live.add(request.id)
        self._http.wait(self._start(request))

    def abort(self, ids: set[int]) -> None:
        if ids := ids & self._live:
            self._live -= ids
            self._http.wait(self._cancel(ids))

    def step(self) -> dict[int, Progress]:
        news = []
        with suppress(queue.Empty):
            news.append(self._news.get(timeout=_MOMENT if self._live else 0))
        news += [self._news.get() for _ in range(self._news.qsize())]
        merged: dict[int, Progress] = {}
        for key, item in news:
            if key not in self._live:
                continue
            if isinstance(item, Exception):
                self.abort(set(self._live))  # the others' news is lost with this step
                raise item
            merged[key] = merged[key].followed_by(item) if key in merged else item
        self._live -= {key for key, progress in merged.items() if progress.finished}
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
        # Equal prompts that arrive together would each be computed. After one has a token, it is in the cache.
        computed = asyncio.Event()
        first = self._computing.setdefault(request.tokens, computed)
        try:
            if first is not computed:
                await first.wait()
            await self._read(request, computed)
        except Exception as error:
            self._news.put((request.id, error))
        finally:
            if first is computed:
                computed.set()
                del self._computing[request.tokens]

    async def _read(self, request: Request, computed: asyncio.Event) -> None:
        sampling, count, last = request.sampling, 0, None
        async with aclosing(self._sample(request)) as stream:
            async for tokens, logprobs in stream:
                computed.set()
                count += len(tokens)
                if count == sampling.max_new_tokens or tokens[-1] in sampling.stop_tokens:
                    last = Progress(tokens, logprobs, True)  # told once the server has let go of it
                else:
                    self._news.put((request.id, Progress(tokens, logprobs, False)))
        if last is None or count > sampling.max_new_tokens:
            raise RunError(
                f"{self._http.name} ended a request after {count} of {sampling.max_new_tokens} tokens, without a stop "
                "token. Its cache may be too small for policy.max_seq_len, or something else may have aborted it."
            )
        self._news.put((request.id, last))
