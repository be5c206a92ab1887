"""Parts of named tensors. A backend says which parts it holds, and loading, saving and gathering need no more."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Box = tuple[slice, ...]  # with a start and a stop in every dimension


def box_at(start: Sequence[int], size: Sequence[int]) -> Box:
    return tuple(slice(first, first + length) for first, length in zip(start, size, strict=True))


def size_of(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)


def overlap(a: Box, b: Box) -> Box | None:
    common = tuple(slice(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))
    return common if all(length > 0 for length in size_of(common)) else None


def within(box: Box, outer: Box) -> Box:
    """The box as an index into a tensor that holds only `outer`."""
    return box_at([x.start - y.start for x, y in zip(box, outer, strict=True)], size_of(box))


class Shard(NamedTuple):
    """A view of a rank's memory that holds `box` of the whole tensor."""

    name: str
    shape: tuple[int, ...]
    box: Box
    tensor: Tensor


class Block(NamedTuple):
    """The box `local` of a rank's tensor is `box` of a whole one, which may have more leading dimensions."""

    name: str
    shape: tuple[int, ...]
    box: Box
    local: Box

    @property
    def is_whole(self) -> bool:
        return size_of(self.box) == self.shape

    @classmethod
    def along(cls, name: str, shape: Sequence[int], dim: int, spans: Iterable[range]) -> list["Block"]:
        """A rank's tensor that is these spans of one dimension, end to end."""
        blocks, filled, every = [], 0, [slice(0, length) for length in shape]
        for span in spans:
            box, local = list(every), list(every)
            box[dim], local[dim] = slice(span.start, span.stop), slice(filled, filled + len(span))
            blocks.append(cls(name, tuple(shape), tuple(box), tuple(local)))
            filled += len(span)
        return blocks

    @classmethod
    def whole(cls, name: str, shape: Sequence[int]) -> list["Block"]:
        box = box_at([0] * len(shape), shape)
        return [cls(name, tuple(shape), box, box)]


def cut(blocks: Iterable[Block], tensor: Tensor, start: Sequence[int] | None = None) -> list[Shard]:
    """The shards in a rank's tensor, or in the part of it that begins at `start`."""
    held, shards = box_at(start or [0] * tensor.dim(), tensor.shape), []
    for block in blocks:
        if (common := overlap(block.local, held)) is not None:
            extra, inner = len(block.box) - len(held), within(common, block.local)
            first = [outer.start + span.start for outer, span in zip(block.box[extra:], inner, strict=True)]
            view = tensor.detach()[(None,) * extra + within(common, held)]
            shards.append(Shard(block.name, block.shape, block.box[:extra] + box_at(first, size_of(common)), view))
    return shards


@dataclass(frozen=True)
class Lazy:
    """A tensor of which any box can be read without the rest."""

    shape: tuple[int, ...]
    read: Callable[[Box], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "Lazy":
        return cls(tuple(tensor.shape), tensor.detach().__getitem__)

    @classmethod
    def joined(cls, shape: Sequence[int], pieces: Sequence[tuple[Box, "Lazy"]]) -> "Lazy":
        """From pieces that tile it. A piece may lack leading dimensions."""

        def read(box: Box) -> Tensor:
            result = None
            for place, piece in pieces:
                if (common := overlap(place, box)) is not None:
                    values = piece.read(within(common, place)[len(box) - len(piece.shape) :])
                    if common == box:
                        return values.reshape(size_of(box))
                    result = values.new_empty(size_of(box)) if result is None else result
                    result[within(common, box)] = values
            assert result is not None
            return result

        return cls(tuple(shape), read)

    def whole(self) -> Tensor:
        return self.read(box_at([0] * len(self.shape), self.shape))


Weights = dict[str, Lazy]


@torch.no_grad()
def fill(shards: Iterable[Shard], weights: Weights) -> None:
    for shard in shards:
        shard.tensor.copy_(weights[shard.name].read(shard.box))
