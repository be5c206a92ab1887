"""A virtual cluster on Ray: each slot is a bundle of a placement group, and each worker is an actor in it."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl.config.cluster import GIB
from nemo_rl.distributed.faults import WorkerLost
from nemo_rl.distributed.node_check import NodeCheck, check_nodes
from nemo_rl.distributed.ray_worker import Host, Place, RayWorker
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.slot import Slot
from nemo_rl.distributed.timeouts import Timeouts, Watchdog
from nemo_rl.distributed.variables import driver_variables
from nemo_rl.distributed.worker_group import WorkerGroup, gather
from nemo_rl.errors import UserError

_RESERVE_SECONDS = 20
# The share of a slot that one role reserves. Ray does not enforce it, so it only limits the roles per slot.
_ROLE_SHARE = 0.25


@dataclass(frozen=True)
class RayCluster:
    """A `VirtualCluster` whose workers are Ray actors."""

    _shape: ClusterShape
    _placement: Any
    _nodes: list[str]
    _plugins: Sequence[str]
    _workers_on: Counter[str]  # the number of workers on each node, over all of the run's clusters
    _make_handle: Callable[[Any, str, int], RayWorker]

    @classmethod
    @contextmanager
    def reserve(
        cls, shapes: Sequence[ClusterShape], plugins: Sequence[str], timeouts: Timeouts
    ) -> Iterator[list["RayCluster"]]:
        """Reserve a cluster for each shape, and release them all when the block ends."""
        chosen = _choose_nodes(shapes, timeouts.for_nodes)
        workers_on: Counter[str] = Counter()
        with ExitStack() as stack:
            clusters = []
            for shape, nodes in zip(shapes, chosen, strict=True):
                bundle_nodes = [node for node in nodes for _ in range(shape.workers_per_node)]
                workers_on.update(bundle_nodes)
                placement = ray.util.placement_group(
                    [shape.bundle] * len(bundle_nodes),
                    bundle_label_selector=[{"ray.io/node-id": node} for node in bundle_nodes],
                )
                stack.callback(ray.util.remove_placement_group, placement)  # this also ends its actors
                if not placement.wait(_RESERVE_SECONDS):
                    _require_alive(
                        nodes
                    )  # Ray lists a dead node as alive for a few seconds, so it may have been chosen
                    raise UserError(f"cluster: another job took the resources for these {len(bundle_nodes)} workers")
                watchdog = stack.enter_context(Watchdog())
                handle = partial(RayWorker, watchdog=watchdog, hang_seconds=timeouts.for_a_call(shape.device))
                clusters.append(cls(shape, placement, nodes, plugins, workers_on, handle))
            yield clusters

    def start(
        self, role: str, worker: Callable[..., object], *args: Any, collective: bool = False, replicas: int = 1
    ) -> WorkerGroup:
        """Start an actor in every slot, and build `worker(slot, *args)` in it. See `VirtualCluster.start`."""
        shape = self._shape
        actors = [self._actor(bundle) for bundle in range(shape.world_size)]
        places = self._locate([self._make_handle(actor, role, bundle) for bundle, actor in enumerate(actors)])
        # Ray assigns a node's GPUs to bundles in any order. Sort by node and GPU, so that all roles number ranks alike.
        order = sorted(range(len(actors)), key=lambda i: (i // shape.workers_per_node, places[i].gpus, i))
        workers = [self._make_handle(actors[bundle], role, rank) for rank, bundle in enumerate(order)]
        size = len(order) // replicas
        slots = [
            Slot(
                rank=index % size,
                world_size=size,
                device=shape.device,
                host=places[bundle].host,
                remote=True,
                replica=index // size,
                scratch=places[bundle].scratch,
            )
            for index, bundle in enumerate(order)
        ]
        self._set_up(workers, slots)
        if collective and size > 1:
            for first in range(0, len(order), size):
                on_one_node = first // shape.workers_per_node == (first + size - 1) // shape.workers_per_node
                address = workers[first].host("open_rendezvous", on_one_node).result()
                gather([w.host("join_rendezvous", address) for w in workers[first : first + size]])
        gather([w.host("build", worker, *args) for w in workers])
        restart = partial(self.start, role, worker, *args, collective=collective, replicas=replicas)
        return WorkerGroup(workers, slots, restart, [partial(worker.host, "measure") for worker in workers])

    @staticmethod
    def check(clusters: Sequence["RayCluster"], paths: Mapping[str, Path]) -> None:
        """Test the GPUs, the paths and the network from every node that the clusters use."""
        cluster_of: dict[str, RayCluster] = {}
        # GPU clusters come first, so that NCCL is tested wherever it can be.
        for cluster in sorted(clusters, key=lambda cluster: not cluster._shape.gpus_per_node):
            for node in cluster._nodes:
                cluster_of.setdefault(node, cluster)
        is_only_here = list(cluster_of) == [ray.get_runtime_context().get_node_id()]
        joins_gpus = any(cluster._shape.address and cluster._shape.gpus_per_node for cluster in clusters)
        if is_only_here and not joins_gpus:  # a private cluster's GPUs were checked at the start
            return
        workers = [
            cluster._make_handle(
                cluster._actor(cluster._nodes.index(node) * cluster._shape.workers_per_node), "checking", rank
            )
            for rank, (node, cluster) in enumerate(cluster_of.items())
        ]
        try:
            places = clusters[0]._locate(workers)
            slots = [
                Slot(rank, len(cluster_of), cluster._shape.device, place.host, remote=True)
                for rank, (cluster, place) in enumerate(zip(cluster_of.values(), places, strict=True))
            ]
            gather([worker.host("take", slot) for worker, slot in zip(workers, slots, strict=True)])
            gather([worker.host("build", NodeCheck) for worker in workers])
            names = {node["NodeID"]: node["NodeName"] for node in ray.nodes()}
            check_nodes(WorkerGroup(workers, slots), [names[node] for node in cluster_of], paths)
        finally:
            for worker in workers:
                worker.stop()

    def _set_up(self, workers: list[RayWorker], slots: list[Slot]) -> None:
        """Give each actor its slot, its share of the node, the driver's working folder and the plugins."""
        shape = self._shape
        calls = []
        for rank, (worker, slot) in enumerate(zip(workers, slots, strict=True)):
            neighbours = self._workers_on[self._nodes[rank // shape.workers_per_node]]
            calls += [
                worker.host("take", slot),
                worker.host("share_node", neighbours, shape.options.resources, shape.device),
                worker.host("settle", Path.cwd(), self._plugins),
            ]
        gather(calls)

    def _locate(self, workers: list[RayWorker]) -> list[Place]:
        """Ask each actor where it runs. Watch the nodes meanwhile, since an actor whose node died would never start."""
        interface = self._shape.options.network.interface
        variables = driver_variables()
        places = [worker.host("locate", interface, variables) for worker in workers]
        while wait(places, 1).not_done:
            _require_alive(self._workers_on)
        return gather(places)

    def _actor(self, bundle: int) -> Any:
        return (
            ray.remote(Host)
            .options(
                num_cpus=_ROLE_SHARE * min(1, self._shape.bundle["CPU"]),
                num_gpus=_ROLE_SHARE if self._shape.device.type == "cuda" else 0,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, bundle),
            )
            .remote()
        )


def _require_alive(nodes: Iterable[str]) -> None:
    if set(nodes) - {node["NodeID"] for node in ray.nodes() if node["Alive"]}:
        raise WorkerLost("a node has left the Ray cluster")


def _choose_nodes(shapes: Sequence[ClusterShape], seconds: float) -> list[list[str]]:
    """Choose the nodes for each shape, waiting up to `seconds` for resources to become free.

    All shapes are placed from one reading of the free resources, because Ray shows a reservation only after a delay.
    """
    deadline = time.monotonic() + seconds
    while True:
        free = _free_on_each_node()
        try:
            return [_take_nodes(shape, free) for shape in shapes]
        except UserError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.2)


def _take_nodes(shape: ClusterShape, free: dict[str, dict[str, float]]) -> list[str]:
    """Return the first nodes that have room for a shape, and subtract what it needs from `free`."""
    asked = {kind: round(amount * shape.workers_per_node, 4) for kind, amount in shape.bundle.items()}
    fitting = [node for node, room in free.items() if all(room.get(kind, 0) >= asked[kind] for kind in asked)]
    if len(fitting) < shape.num_nodes:
        each = "; ".join(", ".join(_format_amount(kind, room.get(kind, 0)) for kind in asked) for room in free.values())
        needed = " and ".join(_format_amount(kind, amount) for kind, amount in asked.items())
        raise UserError(
            f"cluster: asked for {shape.num_nodes} nodes with {needed} each, "
            f"and {len(fitting)} are available (free on each node: {each}). "
            "Lower cluster.num_nodes, gpus_per_node, workers_per_node or resources."
        )
    for node in fitting[: shape.num_nodes]:
        free[node] |= {kind: round(free[node][kind] - amount, 4) for kind, amount in asked.items()}
    return fitting[: shape.num_nodes]


def _format_amount(kind: str, amount: float) -> str:
    return f"{amount / GIB:.4g} GiB" if kind == "memory" else f"{amount:g} {kind}s"


def _free_on_each_node() -> dict[str, dict[str, float]]:
    """Return each node's free resources, in a stable order: the driver's node first, then by address."""
    free = available_resources_per_node()
    here = ray.get_runtime_context().get_node_id()
    alive = [node for node in ray.nodes() if node["Alive"]]
    alive.sort(key=lambda node: (node["NodeID"] != here, node["NodeManagerAddress"], node["NodeID"]))
    return {node["NodeID"]: dict(free.get(node["NodeID"], {})) for node in alive}
