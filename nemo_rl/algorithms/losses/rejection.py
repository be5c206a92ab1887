"""Rejection sampling: leave out the tokens or responses on which the trainer and the sampler disagree too much."""

import torch
from torch import Tensor

from nemo_rl.algorithms.losses.importance import MAX_EXPONENT
from nemo_rl.algorithms.losses.penalties import estimate_kl
from nemo_rl.batch import Batch
from nemo_rl.config.correction import RejectionConfig


def rejected(batch: Batch, log_ratios: Tensor, options: RejectionConfig) -> Tensor:
    """Return which tokens are rejected. `log_ratios` are the trainer's log-probs less the sampler's."""
    log_ratios = log_ratios.clamp(-MAX_EXPONENT, MAX_EXPONENT)
    tokens = torch.zeros_like(log_ratios, dtype=torch.bool)
    responses = torch.zeros_like(batch.lengths, dtype=torch.bool)
    if options.token_ratio:
        tokens |= _outside(log_ratios, options.token_ratio)
    if options.every_token_ratio:
        responses |= _has_any(batch, _outside(log_ratios, options.every_token_ratio))
    if options.sequence_ratio:
        responses |= _outside(batch.sum_per_sample(log_ratios), options.sequence_ratio)
    if options.geometric_ratio:
        responses |= _outside(batch.mean_per_sample(log_ratios), options.geometric_ratio)
    if options.max_error:
        responses |= batch.mean_per_sample(log_ratios.abs().exp()) > options.max_error

    for name, limit in options.max_kl.items():
        reduction, estimator = name.split("_")
        divergences = estimate_kl(estimator, -log_ratios, clip=None)  # the sampler drew the tokens
        if reduction == "token":
            tokens |= divergences > limit
        elif reduction == "max":
            responses |= _has_any(batch, divergences > limit)
        elif reduction == "sum":
            responses |= batch.sum_per_sample(divergences) > limit
        else:
            responses |= batch.mean_per_sample(divergences) > limit
    return tokens | batch.spread(responses)


def _outside(log_ratios: Tensor, bounds: tuple[float, float]) -> Tensor:
    ratios = log_ratios.clamp(-MAX_EXPONENT, MAX_EXPONENT).exp()
    return (ratios < bounds[0]) | (ratios > bounds[1])


def _has_any(batch: Batch, flags: Tensor) -> Tensor:
    return batch.sum_per_sample(flags.long()) > 0
