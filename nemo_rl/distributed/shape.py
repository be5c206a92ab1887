"""How many workers a run has, and on what."""

import os
from dataclasses import dataclass

import torch

from nemo_rl.config.cluster import ClusterConfig, DevicesConfig
from nemo_rl.distributed.slot import usable_cores
from nemo_rl.errors import UserError

_WORKERS_PER_CORE = 4  # sharing cores gains no speed, but lets a laptop try a layout


@dataclass(frozen=True)
class ClusterShape:
    num_nodes: int
    workers_per_node: int
    device: torch.device
    address: str | None = None  # of a running Ray cluster

    @property
    def world_size(self) -> int:
        return self.num_nodes * self.workers_per_node

    @property
    def gpus_per_node(self) -> int:
        return self.workers_per_node if self.device.type == "cuda" else 0

    def __str__(self) -> str:
        return f"{self.world_size} x {self.device.type}"

    @classmethod
    def from_config(cls, config: ClusterConfig, gpus_of_others: int = 0) -> "ClusterShape":
        address = config.ray.address or os.environ.get("RAY_ADDRESS") or None
        present = torch.cuda.device_count()
        gpus = config.gpus_per_node
        if gpus is None:
            gpus = (config.workers_per_node or max(1, present - gpus_of_others * (not address))) if present else 0
        return _checked(config, "cluster", gpus, present, address)

    def beside(self, config: DevicesConfig, key: str, gpus_taken: int) -> "ClusterShape":
        """More devices, for one role alone."""
        gpus = config.gpus_beside_gpus if self.gpus_per_node else config.gpus_per_node or 0
        return _checked(config, key, gpus, torch.cuda.device_count() - gpus_taken, self.address)


def _checked(config: DevicesConfig, key: str, gpus: int, free_gpus: int, address: str | None) -> ClusterShape:
    if address is None and config.num_nodes > 1:
        raise UserError(
            f"{key}.num_nodes: asked for {config.num_nodes} nodes, and 1 is available. "
            "To join a running Ray cluster, set cluster.ray.address."
        )
    if address is None and gpus > free_gpus:
        raise UserError(
            f"{key}.gpus_per_node: asked for {gpus} GPUs, and {free_gpus} are available. "
            f"To run on the CPU, set {key}.gpus_per_node=0."
        )
    if address is None and not gpus and (config.workers_per_node or 1) > _WORKERS_PER_CORE * usable_cores():
        raise UserError(
            f"{key}.workers_per_node: asked for {config.workers_per_node} workers, and {usable_cores()} cores "
            f"are available, for at most {_WORKERS_PER_CORE} workers each."
        )
    device = torch.device("cuda", 0) if gpus else torch.device("cpu")
    return ClusterShape(config.num_nodes, gpus or config.workers_per_node or 1, device, address)
