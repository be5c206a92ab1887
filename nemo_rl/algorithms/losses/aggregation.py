"""How an update's per-token terms become one number: each token's weight in their sum."""

from collections.abc import Callable

import torch
from torch import Tensor

from nemo_rl.batch import Batch


def token_mean(batch: Batch) -> Tensor:
    return torch.ones(batch.num_tokens).div_(batch.num_tokens)


def token_sum(batch: Batch) -> Tensor:
    return torch.ones(batch.num_tokens)


def sequence_mean(batch: Batch) -> Tensor:
    return sequence_sum(batch).div_(batch.spread(_tokens_with_the_same(batch, "episode").float()))


def sequence_sum(batch: Batch) -> Tensor:
    """An episode counts once, however many samples it has."""
    return torch.ones(batch.num_tokens).div_(len(batch.scalars["episode"][batch.lengths > 0].unique()))


def constant(batch: Batch, normalizer: float) -> Tensor:
    """Dr. GRPO's (Liu et al. 2025): a token's weight does not depend on any response's length."""
    return sequence_sum(batch).div_(normalizer)


def prompt_mean(batch: Batch) -> Tensor:
    num_groups = len(batch.scalars["group"][batch.lengths > 0].unique())
    return batch.spread(1 / (num_groups * _tokens_with_the_same(batch, "group")))


def _tokens_with_the_same(batch: Batch, scalar: str) -> Tensor:
    """Return for each sample the number of tokens in all samples that have its value of a scalar."""
    values, index_of_sample = batch.scalars[scalar].unique(return_inverse=True)
    return batch.lengths.new_zeros(len(values)).index_add(0, index_of_sample, batch.lengths)[index_of_sample]


AGGREGATIONS: dict[str, Callable[..., Tensor]] = {
    function.__name__: function
    for function in (token_mean, token_sum, sequence_mean, sequence_sum, constant, prompt_mean)
}
