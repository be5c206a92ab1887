"""The process groups of a DTensor layout."""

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
    fsdp = None
    if data_ranks > 1 or cpu_offload:
        shape = sizes.pipeline, data_ranks // (fsdp_size or data_ranks), fsdp_size or data_ranks, sizes.tensor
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
