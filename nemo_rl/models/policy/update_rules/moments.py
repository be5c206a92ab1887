"""An update rule's running averages, with one value for each trained value."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl.checkpoint.shards import Shard, Weights, fill
from nemo_rl.checkpoint.tensors import open_shards
from nemo_rl.models.policy.interface import Part


class Moments:
    """Tensors that are shaped and sharded like the parts, so that any layout can load them.

    A checkpoint holds the moment `exp_avg` of the weight NAME as `exp_avg.NAME`.
    """

    def __init__(self, names: Sequence[str], parts: Sequence[Part], dtype: torch.dtype) -> None:
        self._parts = parts
        self._tensors = {
            name: {part.tensor: torch.zeros_like(part.tensor, dtype=dtype) for part in parts} for name in names
        }

    def __getitem__(self, name: str) -> dict[Tensor, Tensor]:
        """Return one kind of moment, by the parts' tensors."""
        return self._tensors[name]

    def tensors(self) -> list[Tensor]:
        return [moment for moments in self._tensors.values() for moment in moments.values()]

    def shards(self) -> Iterator[Shard]:
        """Yield the shards that this rank writes to a checkpoint."""
        return self._shards([part for part in self._parts if part.is_first_copy])

    def load(self, folder: Path, weights: set[str]) -> None:
        """Load the moments of the named weights."""
        shards = list(self._shards(self._parts))
        saved = open_moments(folder, shards, weights)
        fill((shard for shard in shards if shard.name in saved), saved)

    def _shards(self, parts: Sequence[Part]) -> Iterator[Shard]:
        for name, moments in self._tensors.items():
            for part in parts:
                yield from moment_shards(name, part, moments[part.tensor])


def moment_shards(name: str, part: Part, moment: Tensor) -> list[Shard]:
    """Cut a part's moment into shards, under their names in a checkpoint."""
    return [shard._replace(name=f"{name}.{shard.name}") for shard in part.cut(moment)]


def open_moments(folder: Path, shards: list[Shard], weights: set[str]) -> Weights:
    """Open the saved moments for those of the shards from `moment_shards` that belong to the named weights."""
    wanted = [shard for shard in shards if shard.name.partition(".")[2] in weights]
    return open_shards(folder, {shard.name: shard.shape for shard in wanted})
