"""Mapping Megatron's fused and split tensors to the tensors of the transformers model."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import Tensor

from nemo_rl.checkpoint.shards import Block, Shard, box_at, cut
from nemo_rl.models.families.family import ModuleSource
from nemo_rl.models.policy.collectives import Group, rank, size, span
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
        """Return the blocks of transformers tensors that a Megatron parameter holds."""
        module, _, kind = _EXPERT.sub("", name).rpartition(".")
        source = self.source(module)
        assert source, f"{name} is not in the table of its family"
        if expert := _EXPERT.search(name):
            return self._expert(source, int(expert[1] or expert[2]))
        names = [f"{each}.{kind}" for each in source.modules]
        first = names[0]
        shape = self.shapes[names[0]]
        if source.dim is None or source.dim >= len(shape):  # the bias of a layer that is split by its inputs
            return Block.whole(first, shape)
        if len(names) == 1:  # the vocabulary may be padded at its end
            start = rank(self.tensor) * tensor.shape[source.dim]
            stop = min(start + tensor.shape[source.dim], shape[source.dim])
            return Block.along(first, shape, source.dim, [range(start, stop)])
        # A fused matrix, such as QKV or gate and up: the modules' rows follow each other, once in each group.
        blocks = []
        filled = 0
        groups = self.groups(source)
        for group in range(groups):
            for each in names:
                own = span(self.shapes[each][0], self.tensor)
                part = [len(own) // groups, *shape[1:]]
                other_starts = [0] * len(shape[1:])
                box = [own.start + group * part[0], *other_starts]
                local = [filled, *other_starts]
                blocks.append(Block(each, self.shapes[each], box_at(box, part), box_at(local, part)))
                filled += part[0]
        return blocks

    def groups(self, source: ModuleSource) -> int:
        """Return how many times the modules' rows alternate in this rank's fused matrix."""
        return self.config.num_key_value_heads // size(self.tensor) if source.by_key_head else 1

    def _expert(self, source: ModuleSource, index: int) -> list[Block]:
        """Return the blocks of this rank's expert number `index` in transformers' stacked expert tensor."""
        (name,) = source.modules
        dim = source.dim or 0
        experts, *shape = whole = self.shapes[name]
        count = 1 if dim else 2  # gate and up are concatenated along the outputs
        length = shape[dim] // count
        own = span(length, self.tensor)
        spans = [range(own.start + half * length, own.stop + half * length) for half in range(count)]
        expert = box_at([span(experts, self.expert)[index]], [1])
        return [block._replace(shape=whole, box=expert + block.box) for block in Block.along(name, shape, dim, spans)]


def cut_flat(blocks: list[Block], shape: tuple[int, ...], start: int, flat: Tensor) -> list[Shard]:
    """Return the shards in a range of a flattened parameter, which is what the distributed optimizer holds.

    In a matrix, such a range has up to three rectangles: the end of a row, whole rows, and the start of a row.
    """
    if len(shape) == 1:
        return cut(blocks, flat, [start])
    width = shape[1]
    stop = start + len(flat)
    edges = sorted({start, min(stop, start + -start % width), max(start, stop - stop % width), stop})
    shards = []
    for first, end in pairwise(edges):
        rectangle = flat[first - start : end - start].view(-1, min(width, end - first))
        shards += cut(blocks, rectangle, divmod(first, width))
    return shards
