"""Describing which parts of the full tensors a rank holds.

A backend describes its tensors in these terms. Loading, saving and weight sync need nothing else, so they work for
every parallel layout.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Box = tuple[slice, ...]  # a rectangular region of a tensor, with a start and a stop in every dimension


def box_at(start: Sequence[int], size: Sequence[int]) -> Box:
    """Return the box with this corner and this size."""
    return tuple(slice(first, first + length) for first, length in zip(start, size, strict=True))


def size_of(box: Box) -> tuple[int, ...]:
    """Return a box's length in each dimension."""
    return tuple(span.stop - span.start for span in box)


def overlap(a: Box, b: Box) -> Box | None:
    """Return the intersection of two boxes, or None if it is empty."""
    common = tuple(slice(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))
    return common if all(length > 0 for length in size_of(common)) else None


def within(box: Box, outer: Box) -> Box:
    """Return `box` relative to `outer`, as an index into a tensor that holds only `outer`."""
    start = [span.start - outer_span.start for span, outer_span in zip(box, outer, strict=True)]
    return box_at(start, size_of(box))


class Shard(NamedTuple):
    """A view of a rank's memory that holds the region `box` of the full tensor with this name and shape."""

    name: str
    shape: tuple[int, ...]
    box: Box
    tensor: Tensor


class Block(NamedTuple):
    """A mapping from the region `local` of a rank's tensor to the region `box` of a full tensor.

    `name` and `shape` are those of the full tensor, which may have more leading dimensions, as when experts are
    stacked. A block describes only the layout. `cut` applies it to a tensor, which gives a `Shard`.
    """

    name: str
    shape: tuple[int, ...]
    box: Box
    local: Box

    @property
    def is_whole(self) -> bool:
        """Whether the block covers the full tensor."""
        return size_of(self.box) == self.shape

    @classmethod
    def along(cls, name: str, shape: Sequence[int], dim: int, spans: Iterable[range]) -> list["Block"]:
        """Return the blocks of a rank's tensor that concatenates these ranges of the full tensor's dimension `dim`."""
        blocks = []
        filled = 0
        full_box = [slice(0, length) for length in shape]
        for span in spans:
            box = list(full_box)
            local = list(full_box)
            box[dim] = slice(span.start, span.stop)
            local[dim] = slice(filled, filled + len(span))
            blocks.append(cls(name, tuple(shape), tuple(box), tuple(local)))
            filled += len(span)
        return blocks

    @classmethod
    def whole(cls, name: str, shape: Sequence[int]) -> list["Block"]:
        """Return the single block of a tensor that a rank holds in full."""
        box = box_at([0] * len(shape), shape)
        return [cls(name, tuple(shape), box, box)]


def cut(blocks: Iterable[Block], tensor: Tensor, start: Sequence[int] | None = None) -> list[Shard]:
    """Return the shards in a rank's tensor. With `start`, `tensor` is only the part of it that begins at that index."""
    held = box_at(start or [0] * tensor.dim(), tensor.shape)
    shards = []
    for block in blocks:
        common = overlap(block.local, held)
        if common is None:
            continue
        extra_dims = len(block.box) - len(held)
        inner = within(common, block.local)
        corner = [outer.start + span.start for outer, span in zip(block.box[extra_dims:], inner, strict=True)]
        box = block.box[:extra_dims] + box_at(corner, size_of(common))
        new_axes = (None,) * extra_dims  # so that the view has as many dimensions as the full tensor
        view = tensor.detach()[new_axes + within(common, held)]
        shards.append(Shard(block.name, block.shape, box, view))
    return shards


@dataclass(frozen=True)
class LazyTensor:
    """A lazily loaded tensor: any box of it can be read without reading the rest."""

    shape: tuple[int, ...]
    read: Callable[[Box], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        """Wrap a tensor that is already in memory."""
        return cls(tuple(tensor.shape), tensor.detach().__getitem__)

    @classmethod
    def joined(cls, shape: Sequence[int], pieces: Sequence[tuple[Box, "LazyTensor"]]) -> "LazyTensor":
        """Join pieces that tile a tensor of this shape. A piece may lack leading dimensions."""

        def read(box: Box) -> Tensor:
            result = None
            for place, piece in pieces:
                common = overlap(place, box)
                if common is None:
                    continue
                missing_dims = len(box) - len(piece.shape)
                values = piece.read(within(common, place)[missing_dims:])
                if common == box:
                    return values.reshape(size_of(box))
                if result is None:
                    result = values.new_empty(size_of(box))
                result[within(common, box)] = values
            assert result is not None
            return result

        return cls(tuple(shape), read)

    def whole(self) -> Tensor:
        """Read the full tensor."""
        return self.read(box_at([0] * len(self.shape), self.shape))


Weights = dict[str, LazyTensor]  # a model's full tensors, by name


@torch.no_grad()
def fill(shards: Iterable[Shard], weights: Weights) -> None:
    """Copy into each shard its region of the tensor of the same name."""
    for shard in shards:
        shard.tensor.copy_(weights[shard.name].read(shard.box))
