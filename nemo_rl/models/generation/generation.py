"""The engines as a rollout sees them: one awaitable call per sample."""

import asyncio
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.distributed.residency import Residency
from nemo_rl.distributed.worker_group import WorkerGroup
from nemo_rl.models.generation.interface import Completion, EngineSpec, Sampling
from nemo_rl.models.generation.replica import Replica
from nemo_rl.models.generation.response import Decode, Response


class Generation:
    """`generate` runs on `loop`, and the other methods are for the thread that trains. While the engines sleep or
    take new weights, responses wait with the tokens that they have."""

    def __init__(
        self, workers: WorkerGroup, spec: EngineSpec, decode: Decode, residency: Residency, loop: EventLoop
    ) -> None:
        self.workers, self.residency, self.loop = workers, residency, loop
        self._decode, self._offload = decode, spec.options.offload
        size, capacity = spec.workers_per_replica, spec.options.replica_capacity
        self._replicas = [Replica(workers.workers[i : i + size], capacity) for i in range(0, len(workers), size)]
        self._homes: dict[Hashable, Replica] = {}
        self._open: Counter[Hashable] = Counter()
        self.awake = False

    @property
    def busy_seconds(self) -> float:
        """How long a replica has sampled so far, on average."""
        return fmean(replica.busy_seconds for replica in self._replicas)

    async def generate(
        self, tokens: Sequence[int], sampling: Sampling, seed: int, group: Hashable, *, expendable: bool = False
    ) -> Completion:
        """Sample one response. A group goes to the least loaded replica, which computes its prompt once."""
        if group not in self._homes:
            self._homes[group] = min(self._replicas, key=lambda replica: replica.load)
        result = asyncio.get_running_loop().create_future()
        response = Response(tuple(tokens), sampling, seed, self._decode, result, expendable)
        self._homes[group].submit(response)
        self._open[group] += 1
        try:
            return await response.result
        finally:
            self._open[group] -= 1
            if not self._open[group]:
                del self._open[group], self._homes[group]

    @contextmanager
    def updating(self, version: int) -> Iterator[None]:
        """The block has the workers `load` new weights. None serves again until all have confirmed the whole set."""
        self._pause()
        self.residency.claim(self)
        self.workers.call("begin_load")
        yield
        self.workers.call("finish_load", version)
        self.awake = True
        for replica in self._replicas:
            self.loop.run(replica.resume(version))

    def release(self) -> None:
        if self._offload:
            self._pause()
            self.workers.call("sleep")

    def _pause(self) -> None:
        self.awake = False
        for pausing in [self.loop.start(replica.pause()) for replica in self._replicas]:
            self.loop.wait(pausing)
