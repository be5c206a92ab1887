"""The devices of a run, as numbered slots that groups of workers share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.slot import Slot
from nemo_rl.distributed.worker_group import LocalWorker, WorkerGroup


class VirtualCluster(Protocol):
    def start(self, role: str, worker: Callable[..., object], *args: Any, collective: bool = False) -> WorkerGroup:
        """Build `worker(slot, *args)` in every slot. With `collective`, several workers form a process group first."""


class InProcessCluster:
    """One slot: the driver's own process."""

    def __init__(self, device: torch.device) -> None:
        self._slot = Slot(rank=0, world_size=1, device=device)

    def start(self, role: str, worker: Callable[..., object], *args: Any, collective: bool = False) -> WorkerGroup:
        return WorkerGroup([LocalWorker(worker(self._slot, *args))])


@contextmanager
def open_cluster(shape: ClusterShape, *, needs_processes: bool = False) -> Iterator[VirtualCluster]:
    """Reserve the slots. When the block ends, however it ends, nothing that it started is left running."""
    if shape.world_size == 1 and shape.address is None and not needs_processes:
        yield InProcessCluster(shape.device)
        return

    from nemo_rl.distributed.ray_runtime import connect

    with connect(shape):
        from nemo_rl.distributed.ray_cluster import RayCluster

        with RayCluster.reserve(shape) as cluster:
            yield cluster
