"""Ratios of probabilities: the policy's now to its own before, and that to the sampler's."""

from dataclasses import dataclass

from torch import Tensor

from nemo_rl.algorithms.losses.penalties import MAX_EXPONENT
from nemo_rl.batch import Batch
from nemo_rl.config.rl import RLConfig


def token_ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """Return each token's probability now over its probability before the step's updates."""
    return (logprobs - old_logprobs).clamp(-MAX_EXPONENT, MAX_EXPONENT).exp()


def sampler_gap(batch: Batch, old_logprobs: Tensor) -> Tensor:
    """Return the trainer's log-probs less the sampler's, or 0 where a token was drawn otherwise on purpose."""
    gap = old_logprobs - batch["sampler_logprobs"]
    return gap.where(batch["explored"] == 0, 0) if "explored" in batch.columns else gap


@dataclass(frozen=True)
class TruncatedImportance:
    """A constant weight that turns the sampler's samples into the policy's (Yao et al. 2025), within bounds."""

    per_sequence: bool
    masks: bool  # a weight outside the bounds becomes 0
    low: float
    high: float

    @classmethod
    def from_config(cls, options: RLConfig) -> "TruncatedImportance | None":
        if not options.corrects_for_the_sampler:
            return None
        own = options.importance_sampling
        return cls(per_sequence=own.level == "sequence", masks=own.mode == "mask", low=own.min, high=own.max)

    def __call__(self, batch: Batch, old_logprobs: Tensor) -> dict[str, Tensor]:
        log_ratios = sampler_gap(batch, old_logprobs)
        if self.per_sequence:
            log_ratios = batch.spread(batch.sum_per_sample(log_ratios))
        weights = log_ratios.clamp(-MAX_EXPONENT, MAX_EXPONENT).exp()
        outside = (weights < self.low) | (weights > self.high)
        kept = weights.masked_fill(outside, 0) if self.masks else weights.clamp(self.low, self.high)
        return {"importance_weight": kept, "importance_truncated": outside}
