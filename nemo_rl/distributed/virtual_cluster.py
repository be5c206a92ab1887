"""The virtual cluster: a run's devices as numbered slots, in which groups of workers are started."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch

from nemo_rl.distributed.shape import ClusterShape, check_resources
from nemo_rl.distributed.slot import Slot, apply_resource_limits
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.distributed.worker_group import LocalWorker, WorkerGroup

_DEFAULT_TIMEOUTS = Timeouts()


class VirtualCluster(Protocol):
    """A set of slots, each with one device. Several roles can have a worker in the same slot."""

    def start(
        self, role: str, worker: Callable[..., object], *args: Any, collective: bool = False, replicas: int = 1
    ) -> WorkerGroup:
        """Build `worker(slot, *args)` in every slot, and return the group.

        The slots are divided evenly among `replicas`. With `collective`, each replica of several workers first forms a
        process group.
        """


class InProcessCluster:
    """A cluster of one slot, the driver's own process. It needs no Ray."""

    def __init__(self, device: torch.device) -> None:
        self._slot = Slot(rank=0, world_size=1, device=device)

    def start(
        self, role: str, worker: Callable[..., object], *args: Any, collective: bool = False, replicas: int = 1
    ) -> WorkerGroup:
        return WorkerGroup([LocalWorker(worker(self._slot, *args))], [self._slot])


def is_in_process(shapes: Sequence[ClusterShape], needs_processes: bool) -> bool:
    """Return whether the run stays in the driver's process."""
    return sum(shape.world_size for shape in shapes) == 1 and shapes[0].address is None and not needs_processes


@contextmanager
def open_clusters(
    *shapes: ClusterShape,
    plugins: Sequence[str] = (),
    needs_processes: bool = False,
    timeouts: Timeouts = _DEFAULT_TIMEOUTS,
    paths: Mapping[str, Path] | None = None,
) -> Iterator[list[VirtualCluster]]:
    """Reserve a separate cluster for each shape. However the block ends, nothing that it started is left running.

    The nodes are checked first: they must reach each other and see `paths`, which maps config keys to files.
    `needs_processes` starts Ray even for a single worker.
    """
    check_resources(shapes)
    if is_in_process(shapes, needs_processes):
        apply_resource_limits(shapes[0].options.resources, shapes[0].device)
        yield [InProcessCluster(shapes[0].device)]
        return

    from nemo_rl.distributed.ray_runtime import connect

    with connect(shapes):
        from nemo_rl.distributed.ray_cluster import RayCluster

        with RayCluster.reserve(shapes, plugins, timeouts) as clusters:
            RayCluster.check(clusters, paths or {})
            yield list(clusters)
