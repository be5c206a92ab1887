"""Measuring the memory of a run's GPUs, as the workers on them see it."""

import gc
from typing import NamedTuple

import torch

from nemo_rl.distributed.slot import Slot
from nemo_rl.distributed.virtual_cluster import VirtualCluster


class GpuMemory(NamedTuple):
    """One GPU's memory, in bytes."""

    total: float
    free: float  # what other programs have left
    has_bf16: bool = True  # if not, `auto` means fp16, in which a trained model takes more


def measure_gpu(device: torch.device) -> GpuMemory | None:
    """Return a GPU's memory, or None if this process cannot reach the GPU."""
    if not torch.cuda.is_available():
        return None
    gc.collect()  # an earlier run in this process may have left tensors and cached blocks
    torch.cuda.empty_cache()
    try:
        free, total = torch.cuda.mem_get_info(device)
        compute_capability = torch.cuda.get_device_capability(device)
    except RuntimeError:  # loading the model fails next, with the better message
        return None
    return GpuMemory(total, free, has_bf16=compute_capability >= (8, 0))


def measure_cluster(cluster: VirtualCluster) -> GpuMemory | None:
    """Return the memory that every GPU of a cluster has: the smallest total, minus the most that is in use on any."""
    probes = cluster.start("measuring", _Probe)
    try:
        gpus = probes.call("measure")
    finally:
        probes.stop()
    if None in gpus:
        return None
    total = min(gpu.total for gpu in gpus)
    used = max(gpu.total - gpu.free for gpu in gpus)
    return GpuMemory(total, max(0, total - used), has_bf16=all(gpu.has_bf16 for gpu in gpus))


class _Probe:
    def __init__(self, slot: Slot) -> None:
        self._device = slot.device

    def measure(self) -> GpuMemory | None:
        return measure_gpu(self._device)
