"""The per-token formulas that policy losses are composed of."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.config.rl import RLConfig

_MAX_EXPONENT = 20.0  # clamped before `exp`: afterwards the gradient would already be infinite


def token_ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    return (logprobs - old_logprobs).clamp(-_MAX_EXPONENT, _MAX_EXPONENT).exp()


@dataclass(frozen=True)
class ClippedSurrogate:
    """PPO's objective (Schulman et al. 2017), negated."""

    clip_ratio: float

    def __call__(self, ratio: Tensor, advantages: Tensor) -> dict[str, Tensor]:
        plain = -advantages * ratio
        clipped = -advantages * ratio.clamp(1 - self.clip_ratio, 1 + self.clip_ratio)
        return {"loss": torch.maximum(plain, clipped), "clip_fraction": clipped > plain}


@dataclass(frozen=True)
class TruncatedImportance:
    """A constant weight that turns the sampler's samples into the policy's (Yao et al. 2025), within bounds."""

    per_sequence: bool
    masks: bool  # a weight outside the bounds becomes 0
    low: float
    high: float

    @classmethod
    def of(cls, options: RLConfig) -> "TruncatedImportance | None":
        own = options.importance_sampling
        return (
            cls(own.level == "sequence", own.mode == "mask", own.min, own.max)
            if options.corrects_for_the_sampler
            else None
        )

    def __call__(self, batch: Batch, old_logprobs: Tensor) -> dict[str, Tensor]:
        log_ratios = old_logprobs - batch["sampler_logprobs"]
        if self.per_sequence:
            log_ratios = batch.spread(batch.sum_per_sample(log_ratios))
        weights = log_ratios.clamp(-_MAX_EXPONENT, _MAX_EXPONENT).exp()
        outside = (weights < self.low) | (weights > self.high)
        kept = weights.masked_fill(outside, 0) if self.masks else weights.clamp(self.low, self.high)
        return {"importance_weight": kept, "importance_truncated": outside}


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(policy || reference), capped at 10."""
    log_ratio = (reference_logprobs - logprobs).clamp(-_MAX_EXPONENT, _MAX_EXPONENT)
    return (log_ratio.expm1() - log_ratio).clamp(max=10)
