"""Ratios of probabilities: the policy's now to its own before, and that to the sampler's."""

from dataclasses import dataclass

from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.config.rl import RLConfig

MAX_EXPONENT = 20.0  # clamped before `exp`: afterwards the gradient would already be infinite
_SMALLEST_MEAN = 1e-8  # weights with a smaller mean are left as they are


def token_ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """Return each token's probability now over its probability before the step's updates."""
    return (logprobs - old_logprobs).clamp(-MAX_EXPONENT, MAX_EXPONENT).exp()


def sampler_gap(batch: Batch, old_logprobs: Tensor) -> Tensor:
    """Return the trainer's log-probs less the sampler's, or 0 where a token was drawn otherwise on purpose."""
    gap = old_logprobs - batch["sampler_logprobs"]
    return gap.where(batch["explored"] == 0, 0) if "explored" in batch.columns else gap


def logprobs_of(policy: str, batch: Batch, logprobs: Tensor) -> Tensor:
    """Return the log-probs of the `current` policy, the `old` one or the `sampler`, without a gradient."""
    current = logprobs.detach()
    if policy == "current":
        return current
    old = batch.columns.get("old_logprobs", current)  # where a batch gets one update, that is this very pass
    return old if policy == "old" else old - sampler_gap(batch, old)


@dataclass(frozen=True)
class TruncatedImportance:
    """A constant weight that turns the sampler's samples into the policy's (Yao et al. 2025), within bounds."""

    per_sequence: bool
    masks: bool  # a weight outside the bounds becomes 0
    low: float
    high: float
    numerator: str = "old"  # or "current"
    normalizes: bool = False  # so it must see all the samples at once

    @classmethod
    def from_config(cls, options: RLConfig) -> "TruncatedImportance | None":
        if not options.corrects_for_the_sampler:
            return None
        own = options.importance_sampling
        return cls(
            per_sequence=own.level == "sequence",
            masks=own.mode == "mask",
            low=own.min,
            high=own.max,
            numerator=own.numerator,
            normalizes=own.normalize,
        )

    def __call__(self, batch: Batch, logprobs: Tensor) -> dict[str, Tensor]:
        """Return each token's weight, and whether it met a bound. `logprobs` are the current policy's."""
        log_ratios = sampler_gap(batch, logprobs_of(self.numerator, batch, logprobs))
        if self.per_sequence:
            log_ratios = batch.spread(batch.sum_per_sample(log_ratios))
        weights = log_ratios.clamp(-MAX_EXPONENT, MAX_EXPONENT).exp()
        outside = (weights < self.low) | (weights > self.high)
        kept = weights.masked_fill(outside, 0) if self.masks else weights.clamp(self.low, self.high)
        if self.normalizes:
            counted = batch.mean_per_sample(kept)[batch.lengths > 0] if self.per_sequence else kept
            if counted.mean() > _SMALLEST_MEAN:
                kept = kept / counted.mean()
        return {"importance_weight": kept, "importance_truncated": outside}
