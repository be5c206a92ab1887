"""Workers that tests place on a cluster."""

import os
import time

import torch
import torch.distributed as dist

from nemo_rl.models.generation.worker import EngineWorker


class Probe:
    def __init__(self, slot):
        self.slot = slot

    def where(self):
        import ray

        node = ray.get_runtime_context().get_node_id()
        return self.slot.rank, node, os.environ.get("CUDA_VISIBLE_DEVICES")

    def sum_ranks(self):
        total = torch.tensor(self.slot.rank)
        dist.all_reduce(total)
        return int(total)

    def fail_on(self, rank):
        if self.slot.rank == rank:
            raise ValueError("out of cheese")
        time.sleep(600)

    def die(self):
        os._exit(1)


class FlakyEngineWorker(EngineWorker):
    """The real worker, with its calls from the second to the `last_failure`th ending in an error."""

    def __init__(self, slot, spec, last_failure):
        super().__init__(slot, spec)
        self.calls, self.last_failure = 0, last_failure

    def advance(self, *arguments):
        finished = super().advance(*arguments)
        self.calls += 1
        if 2 <= self.calls <= self.last_failure:
            raise OSError("the device hiccuped")
        return finished
