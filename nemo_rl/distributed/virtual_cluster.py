"""The devices of a run, as numbered slots that groups of workers share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch

from nemo_rl.distributed.patience import Patience
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.slot import Slot
from nemo_rl.distributed.worker_group import LocalWorker, WorkerGroup

_USUAL = Patience()


class VirtualCluster(Protocol):
    def start(
        self, role: str, worker: Callable[..., object], *args: Any, collective: bool = False, replicas: int = 1
    ) -> WorkerGroup:
        """Build `worker(slot, *args)` in every slot. With `collective`, each replica's workers form a process group
        first, if there are several."""


class InProcessCluster:
    """One slot: the driver's own process."""

    def __init__(self, device: torch.device) -> None:
        self._slot = Slot(rank=0, world_size=1, device=device)

    def start(
        self, role: str, worker: Callable[..., object], *args: Any, collective: bool = False, replicas: int = 1
    ) -> WorkerGroup:
        return WorkerGroup([LocalWorker(worker(self._slot, *args))], [self._slot])


@contextmanager
def open_clusters(
    *shapes: ClusterShape, plugins: Sequence[str] = (), needs_processes: bool = False, patience: Patience = _USUAL
) -> Iterator[list[VirtualCluster]]:
    """Reserve separate slots for each shape. However the block ends, nothing that it started is left running."""
    if sum(shape.world_size for shape in shapes) == 1 and shapes[0].address is None and not needs_processes:
        yield [InProcessCluster(shapes[0].device)]
        return

    from nemo_rl.distributed.ray_runtime import connect

    with connect(shapes), ExitStack() as stack:
        from nemo_rl.distributed.ray_cluster import RayCluster

        together = sum(shape.workers_per_node for shape in shapes)  # a private cluster is one machine
        yield [
            stack.enter_context(
                RayCluster.reserve(shape, plugins, shape.workers_per_node if shape.address else together, patience)
            )
            for shape in shapes
        ]
