"""The tokens that the covariance losses single out. Each function sees a whole update, and returns their indices."""

from collections.abc import Callable

import torch
from torch import Tensor

from nemo_rl.algorithms.losses.surrogates import ppo_clip


def some_within_bounds(
    logprobs: Tensor,
    ratio: Tensor,
    advantages: Tensor,
    seed: int,
    cov_fraction: float,
    cov_min: float,
    cov_max: float,
    clip_low: float,
    clip_high: float,
) -> Tensor:
    covariance = _covariance(logprobs, advantages)
    is_clipped = ppo_clip(ratio, advantages, clip_low, clip_high)["clip_fraction"]
    shuffled = torch.randperm(len(logprobs), generator=torch.Generator().manual_seed(seed))
    eligible = (covariance > cov_min) & (covariance < cov_max) & ~is_clipped
    return shuffled[eligible[shuffled]][: _count(logprobs, cov_fraction)]


def the_largest(logprobs: Tensor, advantages: Tensor, cov_fraction: float) -> Tensor:
    return _covariance(logprobs, advantages).argsort(descending=True, stable=True)[: _count(logprobs, cov_fraction)]


CHOOSERS: dict[str, Callable[..., Tensor]] = {"clip_cov": some_within_bounds, "kl_cov": the_largest}


def _covariance(logprobs: Tensor, advantages: Tensor) -> Tensor:
    return (advantages - advantages.double().mean()) * (logprobs - logprobs.double().mean())


def _count(tokens: Tensor, fraction: float) -> int:
    return max(1, int(fraction * len(tokens)))
