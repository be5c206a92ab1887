"""Workers that tests place on a cluster."""

import os
import sys
import time
from types import SimpleNamespace

import huggingface_hub.constants
import torch
import torch.distributed as dist

from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.policy.cpu_offload import local
from nemo_rl.models.policy.worker import PolicyWorker


class Probe:
    def __init__(self, slot):
        self.slot = slot

    def where(self):
        import ray

        node = ray.get_runtime_context().get_node_id()
        return self.slot.rank, node, os.environ.get("CUDA_VISIBLE_DEVICES")

    def environment(self):
        return sys.prefix, os.environ.get("NRL_SHARED_DIR")

    def variables(self, *names):
        return [os.environ.get(name) for name in names]

    def hub_endpoint(self):
        return huggingface_hub.constants.ENDPOINT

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


class OpenPolicyWorker(PolicyWorker):
    """The real worker, with a look at its model."""

    def weights(self):
        return {name: local(weight).detach().cpu().clone() for name, weight in self._model().named_parameters()}

    def watch(self, suffix):
        """From now on, note which operation gives the output of the first module whose name ends so."""
        module = next(module for name, module in self._model().named_modules() if name.endswith(suffix))
        self.operations = []

        def note(module, args, output):
            self.operations.append(type((output[0] if isinstance(output, tuple) else output).grad_fn).__name__)

        module.register_forward_hook(note)

    def watched(self):
        return self.operations

    def _model(self):
        return self._trainers["policy"]._backend.model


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


class WatchedEngineWorker(EngineWorker):
    """The real worker, with a record of its requests."""

    def __init__(self, slot, spec):
        super().__init__(slot, spec)
        self.requests, self.most_open = [], 0

    def advance(self, requests, abandoned, seconds):
        self.requests += requests
        self.most_open = max(self.most_open, len(self._open - abandoned) + len(requests))
        return super().advance(requests, abandoned, seconds)


class Gauged:
    def gauge(self):
        """Bytes on the GPU: this process's now and at most since the last call, and the free ones."""
        reading = SimpleNamespace(held=torch.cuda.memory_allocated(), peak=torch.cuda.max_memory_allocated())
        reading.free = torch.cuda.mem_get_info()[0]
        torch.cuda.reset_peak_memory_stats()
        return reading


class GaugedPolicyWorker(Gauged, PolicyWorker):
    pass


class GaugedEngineWorker(Gauged, EngineWorker):
    pass
