"""How an update's per-token terms become one number: each token's weight in their sum."""

from collections.abc import Callable

import torch
from torch import Tensor

from nemo_rl.batch import Batch


def token_mean(batch: Batch) -> Tensor:
    return torch.ones(len(batch["tokens"])) / len(batch["tokens"])


def sequence_mean(batch: Batch) -> Tensor:
    return sequence_sum(batch) / batch.spread(batch.sum_per_episode(torch.ones_like(batch["tokens"])))


def sequence_sum(batch: Batch) -> Tensor:
    """An episode counts once, however many samples it has."""
    return torch.ones(len(batch["tokens"])) / len(batch.scalars["episode"][batch.lengths > 0].unique())


def constant(batch: Batch, normalizer: float) -> Tensor:
    """Dr. GRPO's (Liu et al. 2025): a token's weight does not depend on any response's length."""
    return sequence_sum(batch) / normalizer


def prompt_mean(batch: Batch) -> Tensor:
    _, groups, tokens = batch.spread(batch.scalars["group"]).unique(return_inverse=True, return_counts=True)
    return 1 / (len(tokens) * tokens[groups])


AGGREGATIONS: dict[str, Callable[..., Tensor]] = {
    function.__name__: function for function in (token_mean, sequence_mean, sequence_sum, constant, prompt_mean)
}
