"""The per-token formulas that policy losses are composed of."""

from dataclasses import dataclass

import torch
from torch import Tensor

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


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(policy || reference), capped at 10."""
    log_ratio = (reference_logprobs - logprobs).clamp(-_MAX_EXPONENT, _MAX_EXPONENT)
    return (log_ratio.expm1() - log_ratio).clamp(max=10)
