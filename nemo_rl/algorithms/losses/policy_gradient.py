"""The loss of the RL algorithms: a surrogate, corrected for the sampler, plus penalties, under one aggregation."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nemo_rl.algorithms.losses import surrogates
from nemo_rl.algorithms.losses.aggregation import AGGREGATIONS, token_mean
from nemo_rl.algorithms.losses.covariance import CHOOSERS
from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.algorithms.losses.importance import TruncatedImportance, sampler_gap, token_ratio
from nemo_rl.algorithms.losses.penalties import ExactPenalty, Penalty, SampledKL, k3, kl_penalty
from nemo_rl.batch import Batch
from nemo_rl.config.objective import LOSSES
from nemo_rl.config.rl import DistillConfig, RLConfig
from nemo_rl.models.policy.interface import Loss, Output, Outputs

SURROGATES = {name: getattr(surrogates, name) for name in LOSSES}
INPUTS = ("logprobs", "old_logprobs", "ratio", "advantages", "entropy", "reference_logprobs", "batch")


@dataclass(frozen=True)
class PolicyGradientLoss(Loss):
    """The loss of GRPO, PPO and distillation, for a batch that has the column `advantages`.

    `run.loss` is the one that the config describes. Each token's loss is

        surrogate(ratio, advantage) * importance weight + the sum of coeff * penalty
    """

    surrogate: Formula  # such as PPO's clipped objective
    aggregation: Formula = field(default_factory=lambda: Formula(token_mean))
    penalties: tuple[Penalty, ...] = ()
    correction: TruncatedImportance | None = None  # for the difference between the sampler and the trainer
    chooser: Formula | None = None  # picks the tokens that a covariance surrogate singles out
    teacher_coeff: float = 0.0  # each token's advantage loses this times its log-ratio to the teacher
    anchors_at_the_sampler: bool = False  # the ratio is to the sampler's log-probs, not to the trainer's old ones

    @classmethod
    def from_config(
        cls, options: RLConfig, algorithm: str = "grpo", max_new_tokens: int | None = None
    ) -> "PolicyGradientLoss":
        """Build the loss of an algorithm's section. `algorithm` names that section in messages."""
        name = options.loss.name
        inherited = {"clip_low": options.clip_ratio, "clip_high": options.clip_ratio, "normalizer": max_new_tokens}
        arguments = inherited | {key: value for key, value in options.loss if value is not None}
        aggregation: str = options.loss.aggregation
        if aggregation == "auto":
            aggregation = LOSSES.get(name, "token_mean")

        penalties = [
            kl_penalty(options.kl_coeff, options.kl_estimator),
            ExactPenalty(-options.entropy_coeff, "entropy"),
        ]
        penalties = [penalty for penalty in penalties if penalty.coeff]
        teacher_coeff = 0.0
        if isinstance(options, DistillConfig):
            if options.teacher.is_exact:
                penalties.append(ExactPenalty(options.teacher.coeff, "teacher_kl"))
            else:
                teacher_coeff = options.teacher.coeff

        return cls(
            surrogate=Formula.from_config(arguments, f"{algorithm}.loss", SURROGATES, INPUTS),
            aggregation=Formula(AGGREGATIONS[aggregation], arguments),
            penalties=tuple(penalties),
            correction=TruncatedImportance.from_config(options),
            chooser=Formula(CHOOSERS[name], arguments) if name in CHOOSERS else None,
            teacher_coeff=teacher_coeff,
            anchors_at_the_sampler=options.loss.anchor == "sampler",
        )

    @property
    def needs(self) -> frozenset[Output]:
        outputs: set[Output] = {"logprobs", *(penalty.needs for penalty in self.penalties)}
        if "entropy" in self.surrogate.reads:
            outputs.add("entropy")
        return frozenset(outputs)

    @property
    def compares_with(self) -> frozenset[str]:
        models = set()
        if "reference_logprobs" in self.surrogate.reads or any(isinstance(own, SampledKL) for own in self.penalties):
            models.add("reference")
        if self.teacher_coeff:
            models.add("teacher")
        return frozenset(models)

    def weights(self, batch: Batch) -> Tensor:
        weights = self.aggregation(batch=batch)
        if self.penalties or self.teacher_coeff or self.surrogate.custom:
            return weights
        # A sample with no advantage has no gradient. It stays in the normaliser, and need not run.
        has_gradient = batch.has_nonzero("advantages")
        if "chosen" in batch.columns:
            has_gradient |= batch.has_nonzero("chosen")
        return weights.masked_fill_(batch.spread(~has_gradient), 0)

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        inputs = self._inputs(batch, outputs)
        old_logprobs = _old_logprobs(batch, outputs)
        terms = {"ratio": inputs["ratio"], "update_kl": k3(old_logprobs - outputs["logprobs"].detach())}
        terms |= self.surrogate.terms(len(old_logprobs), inputs)
        if self.correction:
            terms |= self.correction(batch, old_logprobs)
            terms["loss"] = terms["loss"] * terms["importance_weight"]
        for penalty in self.penalties:
            terms[penalty.name] = penalty(batch, outputs)
            terms["loss"] = terms["loss"] + penalty.coeff * terms[penalty.name]
        if self.teacher_coeff:
            terms["teacher_kl"] = old_logprobs - batch["teacher_logprobs"]
        if "sampler_logprobs" in batch.columns:
            terms["logprob_error"] = sampler_gap(batch, old_logprobs).abs()
        return terms

    def with_chosen(self, minibatch: Batch, logprobs: Tensor, seed: int) -> Batch:
        """Add the column `chosen`, which marks the tokens that the chooser picks by the policy's current `logprobs`."""
        assert self.chooser
        # In the order of the episodes' ids, so that the choice does not depend on the minibatch's order.
        places = minibatch.token_indices(minibatch.scalars["episode"].argsort(stable=True))
        places = places[minibatch["trained"][places]]
        columns = {name: column[places] for name, column in minibatch.columns.items()}
        tokens = Batch(torch.tensor([len(places)]), columns, {})
        chosen = places[self.chooser(**self._inputs(tokens, {"logprobs": logprobs[places]}), seed=seed)]
        return minibatch.with_columns(chosen=torch.zeros_like(minibatch["trained"]).index_fill(0, chosen, True))

    def _inputs(self, batch: Batch, outputs: Outputs) -> dict[str, Any]:
        """Return all that a surrogate can ask for by name."""
        advantages = batch["advantages"]
        old_logprobs = _old_logprobs(batch, outputs)
        if self.teacher_coeff:
            advantages = advantages - self.teacher_coeff * (old_logprobs - batch["teacher_logprobs"])
        if self.anchors_at_the_sampler:
            old_logprobs = old_logprobs - sampler_gap(batch, old_logprobs)
        return {
            **outputs,
            "old_logprobs": old_logprobs,
            "ratio": token_ratio(outputs["logprobs"], old_logprobs),
            "advantages": advantages,
            "reference_logprobs": batch.columns.get("reference_logprobs"),
            "batch": batch,
        }


def _old_logprobs(batch: Batch, outputs: Outputs) -> Tensor:
    """Where a batch gets one update, the policy before the update is this very pass."""
    return batch.columns.get("old_logprobs", outputs["logprobs"].detach())
