"""Slots as the bundles of a Ray placement group, and workers as actors in them."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl.distributed.faults import WorkerLost
from nemo_rl.distributed.patience import Patience
from nemo_rl.distributed.ray_worker import Host, Place, RayWorker
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.slot import Slot
from nemo_rl.distributed.watchdog import Watchdog
from nemo_rl.distributed.worker_group import WorkerGroup, gather
from nemo_rl.errors import UserError

_RESERVE_SECONDS = 20
_ROLE_SHARE = 0.25  # of a slot; Ray only books it, so it bounds the roles in a slot and nothing else
# A running cluster's workers do not inherit these. They go as arguments, because Ray logs a `runtime_env`.
_FORWARDED = ("NRL_", "VLLM_API_KEY", "SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY")


@dataclass(frozen=True)
class RayCluster:
    _shape: ClusterShape
    _placement: Any
    _nodes: set[str]
    _plugins: Sequence[str]
    _workers_on_node: int
    _handle: Callable[[Any, str, int], RayWorker]

    @classmethod
    @contextmanager
    def reserve(
        cls, shape: ClusterShape, plugins: Sequence[str], workers_on_node: int, patience: Patience
    ) -> Iterator["RayCluster"]:
        bundle = {"CPU": 1, "GPU": 1} if shape.device.type == "cuda" else {"CPU": 1}
        chosen = _choose_nodes(shape, bundle, patience.for_nodes)
        nodes = [node for node in chosen for _ in range(shape.workers_per_node)]
        placement = ray.util.placement_group(
            [bundle] * len(nodes), bundle_label_selector=[{"ray.io/node-id": node} for node in nodes]
        )
        try:
            if not placement.wait(_RESERVE_SECONDS):
                raise UserError(f"cluster: another job took the resources for these {len(nodes)} workers")
            with Watchdog() as watchdog:
                handle = partial(RayWorker, watchdog=watchdog, hang_seconds=patience.for_an_answer(shape.device))
                yield cls(shape, placement, set(chosen), plugins, workers_on_node, handle)
        finally:
            ray.util.remove_placement_group(placement)  # which ends its actors

    def start(
        self, role: str, worker: Callable[..., object], *args: Any, collective: bool = False, replicas: int = 1
    ) -> WorkerGroup:
        shape = self._shape
        actors = [self._actor(bundle) for bundle in range(shape.world_size)]
        places = self._locate([self._handle(actor, role, bundle) for bundle, actor in enumerate(actors)])
        # Ray hands a node's GPUs to bundles in any order. Ranks go by node and then by GPU, in every group alike.
        order = sorted(range(len(actors)), key=lambda i: (i // shape.workers_per_node, places[i].gpus, i))
        workers = [self._handle(actors[bundle], role, rank) for rank, bundle in enumerate(order)]
        size = len(order) // replicas
        slots = [
            Slot(index % size, size, shape.device, place.host, True, index // size, place.scratch)
            for index, place in enumerate(places[bundle] for bundle in order)
        ]
        variables = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        setting = self._workers_on_node, Path.cwd(), self._plugins, variables
        gather([w.host("settle", s, *setting) for w, s in zip(workers, slots, strict=True)])
        for first in range(0, len(order), size) if collective and size > 1 else ():
            on_one_node = first // shape.workers_per_node == (first + size - 1) // shape.workers_per_node
            address = workers[first].host("open_rendezvous", on_one_node).result()
            gather([w.host("join_rendezvous", address) for w in workers[first : first + size]])
        gather([w.host("build", worker, *args) for w in workers])
        again = partial(self.start, role, worker, *args, collective=collective, replicas=replicas)
        return WorkerGroup(workers, slots, again)

    def _locate(self, workers: list[RayWorker]) -> list[Place]:
        """An actor whose node has gone would wait for it for ever."""
        places = [worker.host("locate") for worker in workers]
        while wait(places, 1).not_done:
            if self._nodes - {node["NodeID"] for node in ray.nodes() if node["Alive"]}:
                raise WorkerLost("a node has left the Ray cluster")
        return gather(places)

    def _actor(self, bundle: int) -> Any:
        return (
            ray.remote(Host)
            .options(
                num_cpus=_ROLE_SHARE,
                num_gpus=_ROLE_SHARE if self._shape.device.type == "cuda" else 0,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, bundle),
            )
            .remote()
        )


def _choose_nodes(shape: ClusterShape, bundle: dict[str, int], seconds: float) -> list[str]:
    deadline = time.monotonic() + seconds
    while True:
        room = _free_on_each_node(bundle)
        fitting = [node for node, amounts in room.items() if min(amounts.values()) >= shape.workers_per_node]
        if len(fitting) >= shape.num_nodes:
            return fitting[: shape.num_nodes]
        if time.monotonic() > deadline:
            break
        time.sleep(0.2)
    asked = " and ".join(f"{shape.workers_per_node} {kind}s" for kind in bundle)
    each = "; ".join(", ".join(f"{n:g} {kind}s" for kind, n in amounts.items()) for amounts in room.values())
    raise UserError(
        f"cluster: asked for {shape.num_nodes} nodes with {asked} each, and {len(fitting)} are available "
        f"(free on each node: {each}). Lower cluster.num_nodes, gpus_per_node or workers_per_node."
    )


def _free_on_each_node(kinds: Iterable[str]) -> dict[str, dict[str, float]]:
    """In a stable order: the driver's node first, then by address."""
    free = available_resources_per_node()
    here = ray.get_runtime_context().get_node_id()
    alive = [node for node in ray.nodes() if node["Alive"]]
    alive.sort(key=lambda node: (node["NodeID"] != here, node["NodeManagerAddress"], node["NodeID"]))
    return {node["NodeID"]: {kind: free.get(node["NodeID"], {}).get(kind, 0) for kind in kinds} for node in alive}
