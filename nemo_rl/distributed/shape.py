"""How many workers a run has, and on what."""

import os
from dataclasses import dataclass

import torch

from nemo_rl.config.cluster import ClusterConfig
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

    @classmethod
    def from_config(cls, config: ClusterConfig) -> "ClusterShape":
        address = config.ray.address or os.environ.get("RAY_ADDRESS") or None
        present = torch.cuda.device_count()
        gpus = config.gpus_per_node
        if gpus is None:
            gpus = (config.workers_per_node or present) if present else 0
        if address is None and config.num_nodes > 1:
            raise UserError(
                f"cluster.num_nodes: asked for {config.num_nodes} nodes, and 1 is available. "
                "To join a running Ray cluster, set cluster.ray.address."
            )
        if address is None and gpus > present:
            raise UserError(
                f"cluster.gpus_per_node: asked for {gpus} GPUs, and {present} are available. "
                "To run on the CPU, set cluster.gpus_per_node=0."
            )
        if address is None and not gpus and (config.workers_per_node or 1) > _WORKERS_PER_CORE * usable_cores():
            raise UserError(
                f"cluster.workers_per_node: asked for {config.workers_per_node} workers, and {usable_cores()} cores "
                f"are available, for at most {_WORKERS_PER_CORE} workers each."
            )
        device = torch.device("cuda", 0) if gpus else torch.device("cpu")
        return cls(config.num_nodes, gpus or config.workers_per_node or 1, device, address)
