"""The groups that a rank belongs to."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from nemo_rl.config.parallel import DTensorConfig, Sizes
from nemo_rl.distributed.slot import Slot, form_group_of_one, subgroup_backend
from nemo_rl.models.policy.collectives import Group


@dataclass(frozen=True)
class Mesh:
    tensor: Group = None
    context: Group = None
    pipeline: Group = None
    ends: Group = None  # the first and the last stage, which both hold tied embeddings
    fsdp: DeviceMesh | None = None  # over the replicas and the context ranks

    @classmethod
    def of(cls, layout: DTensorConfig, slot: Slot) -> "Mesh":
        if slot.world_size == 1 and not layout.cpu_offload:
            return cls()
        form_group_of_one(slot)
        return _build(layout.sizes, layout.fsdp_size, layout.cpu_offload, slot)


@cache  # roles with the same layout share their groups
def _build(sizes: Sizes, fsdp_size: int | None, cpu_offload: bool, slot: Slot) -> Mesh:
    backend = None if cpu_offload else subgroup_backend()  # offloaded gradients are summed on the CPU
    peers = slot.world_size // (sizes.pipeline * sizes.tensor)
    shape = sizes.pipeline, peers // sizes.context, sizes.context, sizes.tensor
    grid = _device_mesh(slot, shape, ("pipeline", "data", "context", "tensor"), backend)
    fsdp = None
    if peers > 1 or cpu_offload:
        shape = sizes.pipeline, peers // (fsdp_size or peers), fsdp_size or peers, sizes.tensor
        fsdp = _device_mesh(slot, shape, ("pipeline", "replicate", "shard", "tensor"), backend)
        fsdp = fsdp["replicate", "shard"] if shape[1] > 1 else fsdp["shard"]
    ends: Any = grid.get_group("pipeline")
    if sizes.pipeline > 2:
        ends = dist.new_subgroups_by_enumeration(grid.mesh[[0, -1]].flatten(1).T.tolist(), backend=backend)[0]
    return Mesh(grid.get_group("tensor"), grid.get_group("context"), grid.get_group("pipeline"), ends, fsdp)


def _device_mesh(slot: Slot, shape: tuple[int, ...], names: tuple[str, ...], backend: str | None) -> DeviceMesh:
    overrides: dict[int | str, Any] = {}
    for name, size in zip(names, shape, strict=True):
        if backend and size < slot.world_size:  # a dimension that spans all ranks reuses the default group
            overrides[name] = backend
    return init_device_mesh(slot.device.type, shape, mesh_dim_names=names, backend_override=overrides)
