"""Working through a rank's trained values a chunk at a time, in fp32.

Weights and moments may be stored in fewer bits. Only one chunk of them is in fp32 at any time.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl.models.policy.cpu_offload import local
from nemo_rl.models.policy.interface import Part
from nemo_rl.models.policy.split_master import concatenated, copy_out, join, split

# A chunk is large enough to hide the cost of calling each operator, and on a CPU small enough to stay in the cache.
_VALUES_PER_CPU_THREAD = 1 << 19
_MOST_VALUES = 1 << 23
_LOW_BITS = 0xFFFF  # those that fp32 has and bf16 lacks
_GOLDEN_STRIDE = 40503  # 2**16 over the golden ratio. It is odd, so its multiples reach all 2**16 values


class Piece(NamedTuple):
    """A range of the flattened values that this rank holds of a part."""

    part: Part
    span: slice

    def of(self, tensor: Tensor) -> Tensor:
        """Return this range of a tensor that is shaped like the part, as a view."""
        return local(tensor).view(-1)[self.span]

    @property
    def gradient(self) -> Tensor:
        gradient = self.part.master.grad
        assert gradient is not None
        return self.of(gradient)


def chunks(parts: Sequence[Part]) -> Iterator[list[Piece]]:
    """Yield the values that have a gradient, in chunks. A large part is cut up, and small parts share a chunk."""
    chunk: list[Piece] = []
    size = 0
    for part in parts:
        if part.master.grad is None:
            continue
        values = local(part.tensor)
        limit = _MOST_VALUES
        if values.is_cpu:
            limit = min(limit, _VALUES_PER_CPU_THREAD * torch.get_num_threads())
        for start in range(0, values.numel(), limit):
            stop = min(start + limit, values.numel())
            if size + stop - start > limit:
                yield chunk
                chunk = []
                size = 0
            chunk.append(Piece(part, slice(start, stop)))
            size += stop - start
    if chunk:
        yield chunk


@contextmanager
def masters_of(chunk: list[Piece]) -> Iterator[list[Tensor]]:
    """Give the block each piece's master weights in fp32, to change in place."""
    weights = [piece.of(piece.part.tensor) for piece in chunk]
    remainders = [piece.of(piece.part.split.remainder) for piece in chunk if piece.part.split]
    if not remainders:
        yield weights
        return
    masters = join(weights, remainders)
    yield list(masters.split([len(weight) for weight in weights]))
    split(masters, weights, remainders)


@contextmanager
def moments_of(chunk: list[Piece], moments: dict[Tensor, Tensor], step: int) -> Iterator[list[Tensor]]:
    """Give the block each piece's moments in fp32, to change in place. `moments` has them by the parts' tensors.

    Moments in bf16 are stored with dithered rounding. Rounded to the nearest value, a moment would never take a change
    of less than 0.2% of it, and with beta2 = 0.999 the second moment could never fall. So an offset is added before the
    low bits are dropped. Over the steps the offsets cover their range evenly, so a value rounds up as often as its low
    bits say, and no change is lost on average. They depend on the step alone, which a resume and every layout share.
    """
    stored = [piece.of(moments[piece.part.tensor]) for piece in chunk]
    if stored[0].dtype == torch.float32:
        yield stored
        return
    values = concatenated(stored, torch.float32)
    yield list(values.split([len(moment) for moment in stored]))
    bits = values.view(torch.int32)
    bits += step * _GOLDEN_STRIDE & _LOW_BITS
    bits &= ~_LOW_BITS
    copy_out(values, stored)
