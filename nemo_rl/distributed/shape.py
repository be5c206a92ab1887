"""Working out from the config how many nodes and workers a run has, and on which kind of device."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from nemo_rl.config.cluster import GIB, ClusterConfig, DevicesConfig
from nemo_rl.distributed.allocation import usable_cores, usable_memory
from nemo_rl.distributed.slurm_job import Job
from nemo_rl.errors import UserError

_WORKERS_PER_CORE = 4  # sharing cores gains no speed, but lets a laptop try a layout


@dataclass(frozen=True)
class ClusterShape:
    """The number of nodes, the workers on each, and their kind of device. Each worker has one device."""

    num_nodes: int
    workers_per_node: int
    device: torch.device
    address: str | None = None  # of a running Ray cluster
    options: ClusterConfig = field(default_factory=ClusterConfig)  # the run's `ray`, `network` and `resources`

    @property
    def world_size(self) -> int:
        return self.num_nodes * self.workers_per_node

    @property
    def gpus_per_node(self) -> int:
        return self.workers_per_node if self.device.type == "cuda" else 0

    @property
    def bundle(self) -> dict[str, float]:
        """The resources that each worker reserves, as a bundle of a Ray placement group."""
        asked = self.options.resources
        memory = int((asked.memory_per_worker or 0) * GIB)
        amounts = {"CPU": asked.cpu_per_worker or 1, "GPU": min(1, self.gpus_per_node), "memory": memory}
        return {kind: amount for kind, amount in amounts.items() if amount}

    def __str__(self) -> str:
        return f"{self.world_size} x {self.device.type}"

    @classmethod
    def from_config(cls, config: ClusterConfig, others: Sequence[DevicesConfig] = ()) -> "ClusterShape":
        """Return the shape of the policy's cluster. `others` are the roles that have devices of their own."""
        address = config.ray.address or os.environ.get("RAY_ADDRESS") or None
        present = torch.cuda.device_count()
        nodes = config.num_nodes or 1
        gpus = config.gpus_per_node
        job = Job.at(address)
        if job:
            nodes, gpus = _policy_share_of_job(job, config, others)
        elif gpus is None and not present:
            gpus = 0
        elif gpus is None:
            taken = 0 if address else sum(other.gpus_beside_gpus(1) for other in others)
            gpus = config.workers_per_node or max(1, present - taken)
        shape = cls(nodes, gpus or config.workers_per_node or 1, _device(gpus), address, config)
        return _checked(shape, "cluster", present)

    def for_separate_role(self, config: DevicesConfig, key: str, gpus_taken: int) -> "ClusterShape":
        """Return the shape of a role that has devices of its own, in addition to this cluster's.

        `key` is its section.
        """
        job = Job.at(self.address)
        gpus = config.gpus_per_node or 0
        if self.gpus_per_node:
            gpus = config.gpus_beside_gpus(job.gpus if job else 1)
        workers = gpus or config.workers_per_node or 1
        shape = replace(self, num_nodes=config.num_nodes, workers_per_node=workers, device=_device(gpus))
        return _checked(shape, key, torch.cuda.device_count() - gpus_taken)


def check_resources(shapes: Sequence[ClusterShape]) -> None:
    """Raise a `UserError` if this machine lacks the cores or memory that its workers reserve.

    On a cluster, Ray checks.
    """
    asked = shapes[0].options.resources
    workers = sum(shape.workers_per_node for shape in shapes)
    for key, each, present, unit in [
        ("cpu_per_worker", asked.cpu_per_worker, usable_cores(), "cores"),
        ("memory_per_worker", asked.memory_per_worker, usable_memory() / GIB, "GiB"),
    ]:
        if each and each * workers > present and shapes[0].address is None:
            raise UserError(
                f"cluster.resources.{key}: asked for {workers} x {each:g} {unit}, and {present:.4g} are available"
            )


def _device(gpus: int) -> torch.device:
    return torch.device("cuda", 0) if gpus else torch.device("cpu")


def _policy_share_of_job(job: Job, config: ClusterConfig, others: Sequence[DevicesConfig]) -> tuple[int, int]:
    """Return (nodes, GPUs per node) for the policy in a Slurm job.

    It takes as many whole nodes as leave room for the other roles, or else a part of each node.
    """
    given = config.gpus_per_node
    if given is None:
        given = config.workers_per_node if job.gpus else 0
    gpu_counts = range(job.gpus, 0, -1) if given is None else [given]
    node_counts = [config.num_nodes] if config.num_nodes else range(job.num_nodes, 0, -1)
    choices = [(nodes, gpus) for gpus in gpu_counts for nodes in node_counts]

    def fits(nodes: int, gpus: int) -> bool:
        if gpus:
            demands = [(nodes, gpus), *((other.num_nodes, other.gpus_beside_gpus(job.gpus)) for other in others)]
            return _demands_fit(demands, [job.gpus] * job.num_nodes)
        demands = [(nodes, config.workers_per_node or 1), *((o.num_nodes, o.workers_per_node or 1) for o in others)]
        return _demands_fit(demands, [int(job.cpus / (config.resources.cpu_per_worker or 1))] * job.num_nodes)

    # If none fits, reserving the first gives the error.
    return next((choice for choice in choices if fits(*choice)), choices[0])


def _demands_fit(demands: list[tuple[int, int]], free: list[int]) -> bool:
    """Return whether all (nodes, places per node) demands fit.

    Like a reservation, each takes the first nodes with room.
    """
    for nodes, places in demands:
        chosen = [node for node, room in enumerate(free) if room >= places][:nodes]
        if len(chosen) < nodes:
            return False
        for node in chosen:
            free[node] -= places
    return True


def _checked(shape: ClusterShape, key: str, free_gpus: int) -> ClusterShape:
    """Return the shape, or raise a `UserError` if it needs more than this machine and names no cluster."""
    if shape.address:
        return shape
    if shape.num_nodes > 1:
        raise UserError(
            f"{key}.num_nodes: asked for {shape.num_nodes} nodes, and 1 is available. "
            "To join a running Ray cluster, set cluster.ray.address. On Slurm, submit examples/slurm/ray.sbatch."
        )
    if shape.gpus_per_node > free_gpus:
        raise UserError(
            f"{key}.gpus_per_node: asked for {shape.gpus_per_node} GPUs, and {free_gpus} are available. "
            f"To run on the CPU, set {key}.gpus_per_node=0."
        )
    if not shape.gpus_per_node and shape.workers_per_node > _WORKERS_PER_CORE * usable_cores():
        raise UserError(
            f"{key}.workers_per_node: asked for {shape.workers_per_node} workers, and {usable_cores()} cores "
            f"are available, for at most {_WORKERS_PER_CORE} workers each."
        )
    return shape
