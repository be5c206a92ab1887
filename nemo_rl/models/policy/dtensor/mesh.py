"""The process groups of a DTensor layout."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from nemo_rl.config.parallel import DTensorConfig, Sizes
from nemo_rl.distributed.slot import Slot, ensure_process_group, subgroup_backend
from nemo_rl.models.policy.collectives import Group


@dataclass(frozen=True)
class Mesh:
    """This rank's process group for each kind of parallelism. None means this rank alone."""

    tensor: Group = None
    context: Group = None
    pipeline: Group = None
    ends: Group = None  # the first and the last stage, which both hold tied embeddings
    fsdp: DeviceMesh | None = None  # over the replicas and the context ranks
    expert: Group = None  # those of the replicas and context ranks that hold different experts
    expert_fsdp: DeviceMesh | None = None  # and those that hold the same ones

    @classmethod
    def of(cls, layout: DTensorConfig, slot: Slot) -> "Mesh":
        if slot.world_size == 1 and not layout.cpu_offload:
            return cls()
        ensure_process_group(slot)
        return _build(layout.sizes, layout.fsdp_size, layout.cpu_offload, slot)


@cache  # roles with the same layout share their groups
def _build(sizes: Sizes, fsdp_size: int | None, cpu_offload: bool, slot: Slot) -> Mesh:
    backend = None if cpu_offload else subgroup_backend()  # offloaded gradients are summed on the CPU
    data_ranks = slot.world_size // (sizes.pipeline * sizes.tensor)  # data and context parallel together
    shape = sizes.pipeline, data_ranks // sizes.context, sizes.context, sizes.tensor
    grid = _device_mesh(slot, shape, ("pipeline", "data", "context", "tensor"), backend)
    shards = fsdp_size or data_ranks
    fsdp = None
    if data_ranks > 1 or cpu_offload:
        fsdp, _ = _sharding_mesh(slot, sizes, shards, 1, backend)
    expert_fsdp = None
    expert = None
    if sizes.expert > 1:
        # Expert parallelism has split the experts already, so FSDP splits them only as far as is left.
        expert_shards = shards // math.gcd(shards, sizes.expert)
        expert_fsdp, expert = _sharding_mesh(slot, sizes, expert_shards, sizes.expert, backend)
    ends: Any = grid.get_group("pipeline")
    if sizes.pipeline > 2:
        ends = dist.new_subgroups_by_enumeration(grid.mesh[[0, -1]].flatten(1).T.tolist(), backend=backend)[0]
    tensor, context, pipeline = map(grid.get_group, ("tensor", "context", "pipeline"))
    return Mesh(tensor, context, pipeline, ends, fsdp, expert, expert_fsdp)


def _sharding_mesh(
    slot: Slot, sizes: Sizes, shards: int, expert_ranks: int, backend: str | None
) -> tuple[DeviceMesh, Group]:
    """Divide the replicas and context ranks into copies, shards and experts. Return FSDP's mesh, and the last group."""
    copies = slot.world_size // (sizes.pipeline * shards * expert_ranks * sizes.tensor)
    shape = sizes.pipeline, copies, shards, expert_ranks, sizes.tensor
    grid = _device_mesh(slot, shape, ("pipeline", "replicate", "shard", "expert", "tensor"), backend)
    return grid["replicate", "shard"] if copies > 1 else grid["shard"], grid.get_group("expert")


def _device_mesh(slot: Slot, shape: tuple[int, ...], names: tuple[str, ...], backend: str | None) -> DeviceMesh:
    overrides: dict[int | str, Any] = {}
    for name, size in zip(names, shape, strict=True):
        if backend and size < slot.world_size:  # a dimension that spans all ranks reuses the default group
            overrides[name] = backend
    return init_device_mesh(slot.device.type, shape, mesh_dim_names=names, backend_override=overrides)
