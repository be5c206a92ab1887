"""PF-PPO (Zhang et al. 2024): train more often on the samples whose rewards are the most reliable."""

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.config.objective import ResamplingConfig


def resampled(batch: Batch, options: ResamplingConfig, seed: int) -> Batch:
    """As many samples, drawn with replacement by `score`, which is the reward before any KL penalty."""
    if options.method == "none":
        return batch
    order = batch.scalars["episode"].argsort(stable=True)  # so that the draw does not depend on the batch's
    weights = resampling_weights(batch.scalars["score"][order], options)
    drawn = torch.multinomial(weights, len(batch), replacement=True, generator=torch.Generator().manual_seed(seed))
    return batch.select(order[drawn.sort().values])


def resampling_weights(scores: Tensor, options: ResamplingConfig) -> Tensor:
    is_best, is_worst = scores == scores.max(), scores == scores.min()
    by_method = {
        "pow": scores.abs() ** options.power,
        "max_min": (is_best | is_worst).double(),
        "max_random": 0.1 + 0.3 * is_best.double(),
    }
    return by_method[options.method] + 1e-8
