"""Buckets: named tensors packed into flat buffers of bounded size, so that a weight sync needs few transfers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl.distributed.cuda_allocator import shareable_memory

_ALIGNMENT = 256  # bytes; kernels expect a tensor to start where an allocator would put it


class Entry(NamedTuple):
    """The description of one tensor in a bucket."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def padded_nbytes(self) -> int:
        """The bytes that it takes in a buffer, rounded up to the alignment."""
        return -(-self.nbytes // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class Bucket:
    """The layout of some tensors in one buffer. It holds no data itself."""

    entries: tuple[Entry, ...]

    def allocate(self, device: torch.device) -> Tensor:
        """Return a buffer that CUDA IPC can share.

        Its dtype is an integer, so that an all-reduce with zeros is exact.
        """
        with shareable_memory(device):
            return torch.empty(
                sum(entry.padded_nbytes for entry in self.entries) // 8, dtype=torch.int64, device=device
            )

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        """Return the tensors in a buffer, as views by name."""
        parts = buffer.view(torch.uint8).split([entry.padded_nbytes for entry in self.entries])
        return {
            e.name: part[: e.nbytes].view(e.dtype).view(e.shape) for e, part in zip(self.entries, parts, strict=True)
        }


def plan_buckets(entries: Iterable[Entry], limit: int) -> list[Bucket]:
    """Pack the entries in order into buckets of at most `limit` bytes. A larger tensor gets a bucket to itself."""
    groups: list[list[Entry]] = []
    free_bytes = 0
    for entry in entries:
        if not groups or entry.padded_nbytes > free_bytes:
            groups.append([])
            free_bytes = limit
        groups[-1].append(entry)
        free_bytes -= entry.padded_nbytes
    return [Bucket(tuple(group)) for group in groups]
