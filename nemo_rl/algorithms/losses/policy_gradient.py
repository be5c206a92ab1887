"""The loss of the RL algorithms: a surrogate, plus a KL penalty, less an entropy bonus, averaged over tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nemo_rl.algorithms.losses.terms import ClippedSurrogate, TruncatedImportance, k3, token_ratio
from nemo_rl.batch import Batch
from nemo_rl.config.rl import RLConfig
from nemo_rl.models.policy.interface import Output, Outputs


@dataclass(frozen=True)
class PolicyGradientLoss:
    surrogate: Callable[[Tensor, Tensor], dict[str, Tensor]]
    kl_coeff: float = 0.0
    entropy_coeff: float = 0.0
    correction: TruncatedImportance | None = None  # for the sampler
    whole_groups: ClassVar[bool] = False

    @classmethod
    def of(cls, options: RLConfig) -> "PolicyGradientLoss":
        surrogate = ClippedSurrogate(options.clip_ratio)
        return cls(surrogate, options.kl_coeff, options.entropy_coeff, TruncatedImportance.of(options))

    @property
    def needs(self) -> frozenset[Output]:
        return frozenset({"logprobs", "entropy"} if self.entropy_coeff else {"logprobs"})

    def weights(self, batch: Batch) -> Tensor:
        advantages = batch["advantages"]
        weights = torch.ones_like(advantages) / len(advantages)
        if self.kl_coeff or self.entropy_coeff:
            return weights
        # A sample with no advantage has no gradient. It stays in the normaliser, and need not run.
        return weights * batch.spread(batch.sum_per_sample(advantages.abs()) != 0)

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        logprobs = outputs["logprobs"]
        # Where a batch gets one update, the policy before the update is this very pass.
        old_logprobs = batch.columns.get("old_logprobs", logprobs.detach())
        ratio = token_ratio(logprobs, old_logprobs)
        terms = self.surrogate(ratio, batch["advantages"]) | {
            "ratio": ratio,
            "update_kl": k3(old_logprobs, logprobs.detach()),
        }
        if self.correction:
            terms |= self.correction(batch, old_logprobs)
            terms["loss"] = terms["loss"] * terms["importance_weight"]
        if self.kl_coeff:
            terms["kl"] = k3(logprobs, batch["reference_logprobs"])
            terms["loss"] = terms["loss"] + self.kl_coeff * terms["kl"]
        if self.entropy_coeff:
            terms["entropy"] = outputs["entropy"]
            terms["loss"] = terms["loss"] - self.entropy_coeff * terms["entropy"]
        if "sampler_logprobs" in batch.columns:
            terms["logprob_error"] = (old_logprobs - batch["sampler_logprobs"]).abs()
        return terms
