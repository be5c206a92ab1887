"""The devices of a run, as numbered slots that groups of workers share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch

from nemo_rl.distributed.shape import ClusterShape, check_resources
from nemo_rl.distributed.slot import Slot, keep_to_share
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.distributed.worker_group import LocalWorker, WorkerGroup

_USUAL = Timeouts()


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


def is_in_process(shapes: Sequence[ClusterShape], needs_processes: bool) -> bool:
    return sum(shape.world_size for shape in shapes) == 1 and shapes[0].address is None and not needs_processes


@contextmanager
def open_clusters(
    *shapes: ClusterShape,
    plugins: Sequence[str] = (),
    needs_processes: bool = False,
    timeouts: Timeouts = _USUAL,
    paths: Mapping[str, Path] | None = None,
) -> Iterator[list[VirtualCluster]]:
    """Reserve separate slots for each shape, on nodes that reach each other and see `paths`, which are by their keys.
    However the block ends, nothing that it started is left running."""
    check_resources(shapes)
    if is_in_process(shapes, needs_processes):
        keep_to_share(shapes[0].options.resources, shapes[0].device)
        yield [InProcessCluster(shapes[0].device)]
        return

    from nemo_rl.distributed.ray_runtime import connect

    with connect(shapes):
        from nemo_rl.distributed.ray_cluster import RayCluster

        with RayCluster.reserve(shapes, plugins, timeouts) as clusters:
            RayCluster.check(clusters, paths or {})
            yield list(clusters)
