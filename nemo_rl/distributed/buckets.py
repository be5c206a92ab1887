"""Named tensors in flat buffers of bounded size, each of which moves in one piece."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl.distributed.cuda_allocator import shareable_memory

_ALIGNMENT = 256  # bytes; kernels expect a tensor to start where an allocator would put it


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def room(self) -> int:
        return -(-self.nbytes // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class Bucket:
    entries: tuple[Entry, ...]

    def allocate(self, device: torch.device) -> Tensor:
        """Return a buffer that CUDA IPC can share. Its words are integers, so that adding zeros changes no bit."""
        with shareable_memory(device):
            return torch.empty(sum(entry.room for entry in self.entries) // 8, dtype=torch.int64, device=device)

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        parts = buffer.view(torch.uint8).split([entry.room for entry in self.entries])
        return {
            e.name: part[: e.nbytes].view(e.dtype).view(e.shape) for e, part in zip(self.entries, parts, strict=True)
        }


def plan_buckets(entries: Iterable[Entry], limit: int) -> list[Bucket]:
    """In order, and of at most `limit` bytes each. A tensor that is larger has a bucket to itself."""
    groups: list[list[Entry]] = []
    room = 0
    for entry in entries:
        if not groups or entry.room > room:
            groups.append([])
            room = limit
        groups[-1].append(entry)
        room -= entry.room
    return [Bucket(tuple(group)) for group in groups]
