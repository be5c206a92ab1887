"""One rank's part in updating the routers' biases, for any backend. `experts/balancing.py` has the rule."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.distributed.slot import Slot
from nemo_rl.errors import UserError
from nemo_rl.models.experts.balancing import LoadCounter, bias_directions, router_biases
from nemo_rl.models.huggingface import shapes_of
from nemo_rl.models.policy.interface import ModelSpec, Part
from nemo_rl.models.policy.row import Row, RowMaker

# For each updated bias, by its name: how many tokens each of its experts got. The tensors are on the CPU.
ExpertLoads = dict[str, Tensor]


class RouterBiases:
    """Counts the experts' loads over the rows of a pass, and moves the biases by them.

    `model` is the transformers model, before a backend has cut it into stages.
    """

    def __init__(self, spec: ModelSpec, slot: Slot, model: Any) -> None:
        self._key = f"{spec.recipe.section}.router_bias_update_rate"
        self._rate = spec.router_bias_update_rate
        self._slot = slot
        self._layers = {
            name: layer for name, layer in router_biases(model).items() if layer is not None and spec.trains(name, None)
        }
        shapes = shapes_of(model)
        self._sizes = [shapes[name][0] for name in self._layers]
        self.reset()

    def reset(self) -> None:
        """Begin a new count."""
        self._counts = torch.zeros(sum(self._sizes), dtype=torch.int64, device=self._slot.device)

    def counted(self, row: Row, make_row: RowMaker) -> Row:
        """Return a row whose forward pass adds to the count."""
        by_layer = dict(zip(self._layers.values(), self._counts.split(self._sizes), strict=True))
        counter = LoadCounter(by_layer, make_row.samples_per_token(row), make_row.tensor_rank, row.routing)
        return replace(row, routing=counter)

    def total(self, earlier: ExpertLoads | None = None) -> ExpertLoads:
        """Return the count of all ranks, plus any `earlier` one. All ranks must call it together."""
        if self._slot.world_size > 1:
            dist.all_reduce(self._counts)
        loads = dict(zip(self._layers, self._counts.cpu().split(self._sizes), strict=True))
        for name, load in loads.items():
            if not load.any():
                raise UserError(
                    f"{self._key}: the trainer cannot see which experts the router of {name} chooses. Set it to 0."
                )
        return {name: load + earlier[name] for name, load in loads.items()} if earlier else loads

    @torch.no_grad()
    def update(self, parts: Sequence[Part], loads: ExpertLoads) -> None:
        """Move this rank's copies of the biases."""
        for part in parts:
            if part.trained or part.tensor.dim() != 1:
                continue
            for shard in part.cut(part.tensor):
                if shard.name in loads:
                    directions = bias_directions(loads[shard.name])[shard.box].to(shard.tensor)
                    shard.tensor.add_(directions * self._rate)


def imbalance(loads: ExpertLoads) -> float:
    """Return the busiest expert's load over the mean load, averaged over the layers."""
    return sum(int(load.max()) * len(load) / int(load.sum()) for load in loads.values()) / len(loads)
