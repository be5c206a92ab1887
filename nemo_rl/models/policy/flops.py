"""Counting training FLOPs, as in Chowdhery et al. 2022."""

from torch import Tensor

from nemo_rl.models.policy.row import Row
from nemo_rl.models.sizes import ModelSizes


def training_flops(model: ModelSizes, row: Row) -> Tensor | float:
    """Return the FLOPs of the forward and backward pass on a row. Tokens of a shared prefix count once."""
    if not len(row.batch):
        return 0.0
    if row.positions is None:  # padding is no useful work
        tokens = int(row.batch.lengths.sum())
        pairs = (row.batch.lengths * (row.batch.lengths + 1) // 2).sum()
    else:
        tokens = row.positions.numel()
        pairs = (row.positions + 1).sum()
    per_weight = 4 if model.adapter else 6  # two forward, two backward, and two for a trained weight's own gradient
    products = per_weight * (model.active * tokens + model.head * len(row.targets))
    products += 6 * model.active_adapter * tokens
    return products + 12 * model.layers * model.queries * pairs.double()
