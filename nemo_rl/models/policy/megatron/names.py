"""Where the values in Megatron's tensors lie in transformers' tensors."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import Tensor

from nemo_rl.checkpoint.shards import Block, Shard, box_at, cut
from nemo_rl.models.policy.collectives import Group, rank, size, span
from nemo_rl.models.policy.megatron.families import ENDS, FAMILIES, Source

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
# An expert is a module of its own, or under Transformer Engine a numbered weight.
_EXPERT = re.compile(r"\.local_experts\.(\d+)|(?<=\.weight)(\d+)$")


@dataclass(frozen=True)
class Names:
    config: Any
    shapes: dict[str, tuple[int, ...]]
    layers: range
    tensor: Group
    expert: Group

    def source(self, module: str) -> Source | None:
        """With the modules' whole names."""
        if match := _LAYER.fullmatch(module):
            source, layer = FAMILIES[self.config.model_type].layer.get(match[2]), self.layers[int(match[1])]
            return source and source._replace(modules=tuple(f"model.layers.{layer}.{m}" for m in source.modules))
        if module == "output_layer" and "lm_head.weight" not in self.shapes:
            return Source(("score",)) if "score.weight" in self.shapes else ENDS["embedding.word_embeddings"]
        return ENDS.get(module)

    def blocks(self, name: str, tensor: Tensor) -> list[Block]:
        module, _, kind = _EXPERT.sub("", name).rpartition(".")
        source = self.source(module)
        assert source, f"{name} is not in the table of its family"
        if expert := _EXPERT.search(name):
            return self._expert(source, int(expert[1] or expert[2]))
        names = [f"{each}.{kind}" for each in source.modules]
        first, shape = names[0], self.shapes[names[0]]
        if source.dim is None or source.dim >= len(shape):  # the bias of a layer that is split by its inputs
            return Block.whole(first, shape)
        if len(names) == 1:  # the vocabulary may be padded at its end
            start = rank(self.tensor) * tensor.shape[source.dim]
            stop = min(start + tensor.shape[source.dim], shape[source.dim])
            return Block.along(first, shape, source.dim, [range(start, stop)])
        blocks, filled, groups = [], 0, self.groups(source)
        for group in range(groups):
            for each in names:
                own = span(self.shapes[each][0], self.tensor)
                part = [len(own) // groups, *shape[1:]]
                box, local = ([row] + [0] * len(shape[1:]) for row in (own.start + group * part[0], filled))
                blocks.append(Block(each, self.shapes[each], box_at(box, part), box_at(local, part)))
                filled += part[0]
        return blocks

    def groups(self, source: Source) -> int:
        """How often the modules' rows take turns in this rank's matrix."""
        return self.config.num_key_value_heads // size(self.tensor) if source.by_key_head else 1

    def _expert(self, source: Source, index: int) -> list[Block]:
        (name,), dim = source.modules, source.dim or 0
        experts, *shape = whole = self.shapes[name]
        count = 1 if dim else 2  # gate above up
        own = span(length := shape[dim] // count, self.tensor)
        spans = [range(own.start + half * length, own.stop + half * length) for half in range(count)]
        expert = box_at([span(experts, self.expert)[index]], [1])
        return [block._replace(shape=whole, box=expert + block.box) for block in Block.along(name, shape, dim, spans)]


def cut_flat(blocks: list[Block], shape: tuple[int, ...], start: int, flat: Tensor) -> list[Shard]:
    """The distributed optimizer holds a range of a flattened matrix: the end of a row, whole rows, a row's start."""
    if len(shape) == 1:
        return cut(blocks, flat, [start])
    width, stop = shape[1], start + len(flat)
    edges = sorted({start, min(stop, start + -start % width), max(start, stop - stop % width), stop})
    return [
        shard
        for first, end in pairwise(edges)
        for shard in cut(
            blocks, flat[first - start : end - start].view(-1, min(width, end - first)), divmod(first, width)
        )
    ]
