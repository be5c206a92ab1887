"""Tensors on disk: a safetensors file per rank, with each shard's offsets in its header.

Any layout can read what any other wrote, and loading executes no code. The writers of
`torch.distributed.checkpoint` either pickle or hold two more copies of the tensors in memory.
"""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from nemo_rl.errors import RunError, UserError


def save_tensors(tensors: dict[str, Tensor], folder: Path, rank: int) -> None:
    """Every rank calls this. Rank 0 alone writes the tensors that are not sharded."""
    mine = {name: tensor for name, tensor in tensors.items() if rank == 0 or isinstance(tensor, DTensor)}
    shards = {name: _shard(tensor) for name, tensor in mine.items()}
    header = {name: json.dumps({"shape": mine[name].shape, "offsets": at}) for name, (_, at) in shards.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(
            {name: s.contiguous() for name, (s, _) in shards.items()}, folder / f"rank_{rank}.safetensors", header
        )
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {folder}: {error}") from error


@torch.no_grad()
def load_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    """Fill the tensors in place, reading only the parts that this rank holds."""
    unfilled = {name: _shard(tensor)[0].numel() for name, tensor in tensors.items()}
    for path in sorted(folder.glob("rank_*.safetensors")):
        with safe_open(path, "pt") as file:
            header = file.metadata()
            for name in header.keys() & tensors.keys():
                entry = json.loads(header[name])
                if entry["shape"] != list(tensors[name].shape):
                    raise UserError(f"{folder} is of another model: its {name} has the shape {entry['shape']}")
                unfilled[name] -= _copy_overlap(file.get_tensor(name), entry["offsets"], *_shard(tensors[name]))
    if missing := [name for name, count in unfilled.items() if count]:
        raise UserError(f"{folder} is damaged or of another model: it lacks {', '.join(missing[:5])}")


def _shard(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """This rank's part, and where in the whole it begins."""
    if isinstance(tensor, DTensor):
        return tensor.to_local().detach(), list(tensor.__create_chunk_list__()[0].offsets)
    return tensor.detach(), [0] * tensor.dim()


def _copy_overlap(source: Tensor, source_offsets: list[int], target: Tensor, target_offsets: list[int]) -> int:
    for dim, (theirs, ours) in enumerate(zip(source_offsets, target_offsets, strict=True)):
        start = max(theirs, ours)
        length = min(theirs + source.shape[dim], ours + target.shape[dim]) - start
        if length <= 0:
            return 0
        source, target = source.narrow(dim, start - theirs, length), target.narrow(dim, start - ours, length)
    return target.copy_(source).numel()
