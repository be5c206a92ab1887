"""Reading and setting the values of a rank's parts in their full precision, however they are stored."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from nemo_rl.checkpoint.shards import Shard, Weights, fill
from nemo_rl.models.policy.interface import Part
from nemo_rl.models.policy.split_master import join, split


def saved_shards(parts: Iterable[Part]) -> Iterator[Shard]:
    """Yield the parts' shards as a checkpoint stores them. A split master is joined only when its turn comes."""
    for part in parts:
        yield from part.cut(_values(part))


@torch.no_grad()
def fill_parts(parts: Iterable[Part], weights: Weights, *, missing_ok: bool = False) -> None:
    """Set the parts from the tensors in `weights`. With `missing_ok`, those that it lacks stay as they are."""
    for part in parts:
        values = _values(part)
        fill((shard for shard in part.cut(values) if shard.name in weights or not missing_ok), weights)
        if part.split:
            split(values.view(-1), [part.tensor.view(-1)], [part.split.remainder.view(-1)])


def _values(part: Part) -> Tensor:
    """Return the part's own tensor, or a new one with the values of its split master."""
    if not part.split:
        return part.tensor
    return join([part.tensor.detach().view(-1)], [part.split.remainder.view(-1)]).view(part.tensor.shape)
