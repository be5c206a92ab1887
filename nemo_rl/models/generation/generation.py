"""The engines as a rollout sees them: one awaitable call per sample."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.distributed.faults import WorkerFault, is_out_of_memory, needing_memory, out_of_memory
from nemo_rl.distributed.worker_group import WorkerGroup
from nemo_rl.errors import RunError
from nemo_rl.models.generation.interface import Completion, EngineLost, EngineSpec, Sampling
from nemo_rl.models.generation.replica import Replica
from nemo_rl.models.generation.response import Decode, Response
from nemo_rl.models.tokenizer import no_row_error


class Generation:
    """`generate` runs on `loop`, and the other methods are for the thread that trains. While the engines sleep or
    take new weights, responses wait with the tokens that they have."""

    needs_base: bool  # whether the next sync must carry more than the adapter

    def __init__(
        self, workers: WorkerGroup, spec: EngineSpec, decode: Decode, colocation: Colocation, loop: EventLoop
    ) -> None:
        self.spec, self.colocation, self.loop, self._decode = spec, colocation, loop, decode
        self._earlier_busy_seconds = 0.0
        self._vocab_size = spec.recipe.config().get_text_config().vocab_size
        self._take(workers)

    @property
    def busy_seconds(self) -> float:
        """How long a replica has sampled so far, on average."""
        return self._earlier_busy_seconds + fmean(replica.busy_seconds for replica in self._replicas)

    async def generate(
        self, tokens: Sequence[int], sampling: Sampling, seed: int, group: Hashable, *, expendable: bool = False
    ) -> Completion:
        """Sample one response. A group goes to the least loaded replica, which computes its prompt once."""
        highest = max(tokens, default=0)
        if highest >= self._vocab_size and not expendable:  # an expendable request fails without stopping the run
            raise no_row_error(highest, self.spec.recipe.name, self.spec.recipe.key)
        homes, still_open = self._homes, self._open  # new workers come with new ones
        if group not in homes:
            homes[group] = min(self._replicas, key=lambda replica: replica.load)
        result = asyncio.get_running_loop().create_future()
        homes[group].submit(Response(tuple(tokens), sampling, seed, self._decode, result, expendable))
        still_open[group] += 1
        try:
            return await result
        finally:
            still_open[group] -= 1
            if not still_open[group]:
                del still_open[group], homes[group]

    @contextmanager
    def updating(self, version: int) -> Iterator[None]:
        """The block has the workers `load` new weights. None serves again until all have confirmed the whole set."""
        self._pause()
        self.colocation.claim(self)
        self._call("begin_load", self.needs_base)
        yield
        self.needs_base = not all(self._call("finish_load", version))
        self.awake = True
        for replica in self._replicas:
            self.loop.run(replica.resume(version))

    def release(self) -> None:
        if self.spec.options.offload:
            self._pause()
            try:
                self._call("sleep")
            except EngineLost:
                self.workers.stop()  # which frees their memory just as well

    def replace(self) -> None:
        """All replicas start anew: together that takes no longer than one, and they share a channel for weights."""
        assert self.workers.again
        self.workers.stop()
        self.colocation.claim(self)
        with needing_memory("starting the engines", self.spec.memory_advice):
            workers = self.workers.again()
        self._earlier_busy_seconds = self.busy_seconds
        self.loop.run(_on_loop(self._take, workers))

    def _take(self, workers: WorkerGroup) -> None:
        size, capacity = self.spec.workers_per_replica, self.spec.options.replica_capacity
        groups = [workers.workers[first : first + size] for first in range(0, len(workers), size)]
        self._replicas = [Replica(ranks, capacity, self._give_up) for ranks in groups]
        self._homes: dict[Hashable, Replica] = {}
        self._open: Counter[Hashable] = Counter()
        self._failure: RunError | None = None
        self.workers, self.awake = workers, False
        self.needs_base = True

    def _call(self, method: str, *args: Any) -> list[Any]:
        results = []
        if not self._failure:
            try:
                results = self.workers.call(method, *args)
            except WorkerFault as error:
                self.loop.run(_on_loop(self._close, EngineLost(str(error))))
        if self._failure:
            raise self._failure
        return results

    def _give_up(self, error: Exception, count: int) -> None:
        failure: RunError = EngineLost(f"sampling failed{f' {count} times in a row' * (count > 1)}: {error}")
        if is_out_of_memory(error):
            failure = out_of_memory("sampling", self.spec.memory_advice, error)
        failure.__cause__ = error
        self._close(failure)

    def _close(self, failure: RunError) -> None:
        self._failure, self.awake = failure, False
        for replica in self._replicas:
            replica.close(failure)

    def _pause(self) -> None:
        self.awake = False
        for pausing in [self.loop.start(replica.pause()) for replica in self._replicas if not self._failure]:
            self.loop.wait(pausing)


async def _on_loop(function: Callable[..., None], *args: Any) -> None:
    function(*args)
