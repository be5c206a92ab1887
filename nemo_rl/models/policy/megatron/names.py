"""Mapping Megatron's fused and split tensors to the tensors of the transformers model."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import Tensor

from nemo_rl.checkpoint.shards import Block, Shard, box_at, cut
from nemo_rl.models.families.family import ModuleSource
from nemo_rl.models.policy.collectives import Group, rank, span
from nemo_rl.models.policy.megatron.architecture import ENDS, mapping_of

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
# An expert is a module of its own, or under Transformer Engine a numbered weight.
_EXPERT = re.compile(r"\.local_experts\.(\d+)|(?<=\.weight)(\d+)$")


@dataclass(frozen=True)
class NameMap:
    """Finds where this rank's Megatron tensors lie in the transformers model's tensors."""

    config: Any
    shapes: dict[str, tuple[int, ...]]
    layers: range
    tensor: Group
    expert: Group

    def source(self, module: str) -> ModuleSource | None:
        """Return the transformers modules, by full name, that a Megatron module is made of."""
        if match := _LAYER.fullmatch(module):
            source = mapping_of(self.config).layer.get(match[2])
            layer = self.layers[int(match[1])]
            if source is None:
                return None
            return source._replace(modules=tuple(f"model.layers.{layer}.{name}" for name in source.modules))
        if module == "output_layer" and "lm_head.weight" not in self.shapes:
            return ModuleSource(("score",)) if "score.weight" in self.shapes else ENDS["embedding.word_embeddings"]
        return ENDS.get(module)

    def blocks(self, name: str, tensor: Tensor) -> list[Block]:
        """Return the blocks of transformers tensors that a Megatron parameter or buffer holds."""
        module, _, kind = _EXPERT.sub("", name).rpartition(".")
        if source := self.source(name):  # the table has the tensor itself
            names = list(source.modules)
        else:
            source = self.source(module)
            assert source, f"{name} is not in the table of its family"
            names = [f"{each}.{kind}" for each in source.modules]
        if expert := _EXPERT.search(name):
            return self._expert(source, int(expert[1] or expert[2]))
        first = names[0]
        shape = self.shapes[first]
        if source.dim is None or source.dim >= len(shape):  # the bias of a layer that is split by its inputs
            return Block.whole(first, shape)
        if len(names) == 1 and not source.parts:  # the vocabulary may be padded at its end
            start = rank(self.tensor) * tensor.shape[source.dim]
            stop = min(start + tensor.shape[source.dim], shape[source.dim])
            return Block.along(first, shape, source.dim, [range(start, stop)])
        blocks = []
        filled = 0
        for index, rows in self.fused_rows(source):
            (block,) = Block.along(names[index], self.shapes[names[index]], 0, [rows])
            blocks.append(block._replace(local=(slice(filled, filled + len(rows)), *block.local[1:])))
            filled += len(rows)
        return blocks

    def fused_rows(self, source: ModuleSource) -> Iterator[tuple[int, range]]:
        """Yield the pieces of this rank's fused matrix, such as QKV, in their order.

        Each is the index of one of the source's modules, and a range of that module's rows.
        """
        lengths = [self.shapes[f"{module}.weight"][0] for module in source.modules]
        if source.by_key_head:
            yield from self._rows_by_key_head(source, lengths)
            return
        for index, length in enumerate(lengths):
            parts = source.parts(self.config) if source.parts and index == 0 else [length]
            for rows in own_spans(parts, self.tensor):
                yield index, rows

    def _rows_by_key_head(self, source: ModuleSource, lengths: list[int]) -> Iterator[tuple[int, range]]:
        key_heads = self.config.num_key_value_heads
        head_size = lengths[-1] // key_heads
        for key_head in span(key_heads, self.tensor):
            for index, length in enumerate(lengths):
                rows = range(key_head * length // key_heads, (key_head + 1) * length // key_heads)
                if index == 0 and source.has_gates:  # Megatron has a group's queries first, and then their gates
                    for start in [*rows[:: 2 * head_size], *rows[head_size :: 2 * head_size]]:
                        yield index, range(start, start + head_size)
                else:
                    yield index, rows

    def _expert(self, source: ModuleSource, index: int) -> list[Block]:
        """Return the blocks of this rank's expert number `index` in transformers' stacked expert tensor."""
        (name,) = source.modules
        dim = source.dim or 0
        experts, *shape = whole = self.shapes[name]
        count = 1 if dim else 2  # gate and up are concatenated along the outputs
        spans = own_spans([shape[dim] // count] * count, self.tensor)
        expert = box_at([span(experts, self.expert)[index]], [1])
        return [block._replace(shape=whole, box=expert + block.box) for block in Block.along(name, shape, dim, spans)]


def own_spans(parts: Sequence[int], group: Group) -> list[range]:
    """Return this rank's ranges of a dimension that joins parts of these sizes, each of which is split by itself."""
    spans = []
    start = 0
    for length in parts:
        own = span(length, group)
        spans.append(range(start + own.start, start + own.stop))
        start += length
    return spans


def cut_flat(blocks: list[Block], shape: tuple[int, ...], start: int, flat: Tensor) -> list[Shard]:
    """Return the shards in a range of a flattened parameter, which is what the distributed optimizer holds."""
    return [shard for corner, box in _boxes(shape, start, flat) for shard in cut(blocks, box, corner)]


def _boxes(shape: tuple[int, ...], start: int, flat: Tensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Yield the corner and a view of each box in a range of a flattened tensor.

    In a matrix there are up to three: the end of a row, whole rows, and the start of a row.
    """
    width = math.prod(shape[1:])
    stop = start + len(flat)
    edges = sorted({start, min(stop, start + -start % width), max(start, stop - stop % width), stop})
    for first, end in pairwise(edges):
        piece = flat[first - start : end - start]
        row, within_row = divmod(first, width)
        if len(piece) >= width:
            yield (row, *[0] * len(shape[1:])), piece.view(-1, *shape[1:])
        else:
            for corner, box in _boxes(shape[1:], within_row, piece):
                yield (row, *corner), box[None]
