"""The driver's client for the engines, with one awaitable call per response."""

import asyncio
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from statistics import fmean
from typing import Any

import numpy as np
import torch

from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.distributed.faults import WorkerFault, explain_out_of_memory, is_out_of_memory, out_of_memory
from nemo_rl.distributed.worker_group import WorkerGroup
from nemo_rl.errors import RunError
from nemo_rl.models.generation.interface import Completion, EngineLost, EngineSpec, Sampling
from nemo_rl.models.generation.replica import Replica, seconds_per_call
from nemo_rl.models.generation.response import Decode, Listener, Response
from nemo_rl.models.generation.weight_check import WeightDifferences
from nemo_rl.models.tokenizer import no_row_error

_REMEMBERED_GROUPS = 1 << 16


class Generation:
    """Routes requests to the engine replicas, and pauses them for sleep and for weight updates.

    `generate` runs on the event loop `loop`. The other methods are for the training thread. While the engines sleep or
    load new weights, unfinished responses wait and keep the tokens that they have.
    """

    needs_base: bool  # whether the next sync must carry more than the adapter
    _answered: OrderedDict[Hashable, Replica]  # the groups with a finished response, and the replica of each

    def __init__(
        self, workers: WorkerGroup, spec: EngineSpec, decode: Decode, colocation: Colocation, loop: EventLoop
    ) -> None:
        self.spec = spec
        self.colocation = colocation
        self.loop = loop
        self._decode = decode
        self._earlier_busy_seconds = 0.0
        self._vocab_size = spec.recipe.config().get_text_config().vocab_size
        self._attach(workers)

    @property
    def busy_seconds(self) -> float:
        """The time that a replica has spent sampling so far, averaged over the replicas."""
        return self._earlier_busy_seconds + fmean(replica.busy_seconds for replica in self._replicas)

    async def generate(
        self,
        tokens: Sequence[int],
        sampling: Sampling,
        seed: int,
        group: Hashable,
        *,
        expendable: bool = False,
        listener: Listener | None = None,
    ) -> Completion:
        """Sample one response to the prompt `tokens`.

        All requests of one `group` go to the same replica, the least loaded one, so that their prompt is computed once.
        Until the weights change, so do its later turns, which go ahead of other requests while their context is cached.
        An `expendable` request is one that the run does not wait for, and whose failure does not stop the run.
        `listener` is called whenever the unfinished response has grown, which with `sampling.streamed` is at once.
        """
        prompt = array("i", tokens)
        highest = int(np.max(prompt, initial=0))
        if highest >= self._vocab_size and not expendable:
            raise no_row_error(highest, self.spec.recipe.tokenizer(), self.spec.recipe.key)
        # Keep these in locals, because replacing the workers replaces the attributes.
        replica_of = self._replica_of
        still_open = self._open
        answered = self._answered
        if group not in replica_of:
            replica_of[group] = answered.get(group) or min(self._replicas, key=lambda replica: replica.load)
        result = asyncio.get_running_loop().create_future()
        response = Response(prompt, sampling, seed, self._decode, result, expendable, listener)
        replica_of[group].submit(response, goes_first=group in answered and not expendable)
        still_open[group] += 1
        try:
            return await result
        finally:
            answered[group] = replica_of[group]
            if len(answered) > _REMEMBERED_GROUPS:
                answered.popitem(last=False)
            still_open[group] -= 1
            if not still_open[group]:
                del still_open[group], replica_of[group]

    @contextmanager
    def updating(self, version: int) -> Iterator[None]:
        """Pause sampling while the block sends new weights to the workers' `load`.

        No replica samples again until all have confirmed that they have every tensor of `version`.
        """
        self._pause()
        self.colocation.claim(self)
        self._call("begin_load", self.needs_base)
        yield
        self.needs_base = not all(self._call("finish_load", version))
        self._answered = OrderedDict()
        self.awake = True
        for replica in self._replicas:
            self.loop.run(replica.resume(version))

    def clear_caches(self) -> None:
        """Have the built-in engines forget earlier prompts.

        What a validation has cached would change the rounding of the next step's samples, and a resumed run lacks it.
        """
        self._answered = OrderedDict()
        if self.spec.backend == "builtin" and self.awake:
            with suppress(EngineLost):  # the next request meets this failure again
                self._call("clear_cache")

    def begin_weight_check(self) -> None:
        """Pause until the next sync, and have it compare the policy's weights with those that the engines hold now."""
        self._pause()
        if any(self._call("begin_weight_check")):
            self.needs_base = True

    def weight_differences(self) -> WeightDifferences:
        """Return what that sync has found, on the worker where the most tensors differed."""
        return max(self._call("weight_differences"), key=lambda differences: len(differences.names))

    def dtype(self) -> torch.dtype:
        """Return the type that the engines compute in."""
        return self._call("dtype")[0]

    def release(self) -> None:
        """Put the engines to sleep, if `generation.offload` is on, so that another model can use their memory."""
        if self.spec.options.offload:
            self._pause()
            try:
                self._call("sleep")
            except EngineLost:
                self.workers.stop()  # stopping them frees their memory too

    def replace(self) -> None:
        """Restart all replicas. That takes no longer than restarting one, and they share one channel for weights."""
        assert self.workers.restart
        self.workers.stop()
        self.colocation.claim(self)
        with explain_out_of_memory("starting the engines", self.spec.memory_advice):
            workers = self.workers.restart()
        self._earlier_busy_seconds = self.busy_seconds
        self.loop.run(_on_loop(self._attach, workers))

    def _attach(self, workers: WorkerGroup) -> None:
        """Start to use these workers, which have no weights yet."""
        size = self.spec.workers_per_replica
        capacity = self.spec.options.replica_capacity
        groups = [workers.workers[first : first + size] for first in range(0, len(workers), size)]
        seconds = seconds_per_call(len(groups))
        self._replicas = [Replica(ranks, capacity, seconds, self._on_replica_failure) for ranks in groups]
        self._replica_of: dict[Hashable, Replica] = {}
        self._open: Counter[Hashable] = Counter()
        self._answered = OrderedDict()
        self._failure: RunError | None = None
        self.workers = workers
        self.awake = False
        self.needs_base = True

    def _call(self, method: str, *args: Any) -> list[Any]:
        """Call a method on every worker. After a failure, this and all later calls raise it."""
        results = []
        if not self._failure:
            try:
                results = self.workers.call(method, *args)
            except WorkerFault as error:
                self.loop.run(_on_loop(self._close, EngineLost(str(error))))
        if self._failure:
            raise self._failure
        return results

    def _on_replica_failure(self, error: Exception, count: int) -> None:
        repeated = f" {count} times in a row" if count > 1 else ""
        failure: RunError = EngineLost(f"sampling failed{repeated}: {error}")
        if is_out_of_memory(error):
            failure = out_of_memory("sampling", self.spec.memory_advice, error)
        failure.__cause__ = error
        self._close(failure)

    def _close(self, failure: RunError) -> None:
        self._failure = failure
        self.awake = False
        for replica in self._replicas:
            replica.close(failure)

    def _pause(self) -> None:
        self.awake = False
        if self._failure:
            return
        # Start all before waiting for any, so that the replicas pause at the same time.
        pausing = [self.loop.start(replica.pause()) for replica in self._replicas]
        for future in pausing:
            self.loop.wait(future)


async def _on_loop(function: Callable[..., None], *args: Any) -> None:
    """Wrap a plain function so that it can run on the event loop's thread."""
    function(*args)
