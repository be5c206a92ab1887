"""The loss of the RL algorithms: a surrogate, corrected for the sampler, plus penalties, under one aggregation."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nemo_rl.algorithms.losses import surrogates
from nemo_rl.algorithms.losses.aggregation import AGGREGATIONS, token_mean
from nemo_rl.algorithms.losses.covariance import CHOOSERS
from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.algorithms.losses.importance import TruncatedImportance, logprobs_of, sampler_gap, token_ratio
from nemo_rl.algorithms.losses.penalties import ExactPenalty, Penalty, SampledKL, clipped, k3, kl_penalty
from nemo_rl.algorithms.losses.rejection import rejected
from nemo_rl.batch import Batch
from nemo_rl.config.correction import RejectionConfig
from nemo_rl.config.objective import LOSSES
from nemo_rl.config.rl import DistillConfig, RLConfig
from nemo_rl.models.policy.interface import Loss, Output, Outputs

if TYPE_CHECKING:
    from nemo_rl.models.policy.policy import Policy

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
    teacher_clip: float | None = None  # the largest size of that log-ratio to the teacher
    rejection: RejectionConfig | None = None  # of the tokens on which the sampler and the trainer disagree
    penalty_aggregation: Formula | None = None  # if it is not `aggregation`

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
            kl_penalty(options.kl_coeff, options.kl_estimator, options.kl_clip, options.kl_weighting),
            ExactPenalty(-options.entropy_coeff, "entropy"),
        ]
        penalties = [penalty for penalty in penalties if penalty.coeff]
        teacher_coeff = 0.0
        teacher_clip = None
        if isinstance(options, DistillConfig):
            teacher_clip = options.teacher.clip
            if options.teacher.is_exact:
                penalties.append(ExactPenalty(options.teacher.coeff, "teacher_kl", teacher_clip))
            else:
                teacher_coeff = options.teacher.coeff

        penalty_aggregation = None
        if options.loss.penalty_aggregation not in ("auto", aggregation):
            penalty_aggregation = Formula(AGGREGATIONS[options.loss.penalty_aggregation], arguments)

        return cls(
            surrogate=Formula.from_config(arguments, f"{algorithm}.loss", SURROGATES, INPUTS),
            aggregation=Formula(AGGREGATIONS[aggregation], arguments),
            penalties=tuple(penalties),
            correction=TruncatedImportance.from_config(options),
            chooser=Formula(CHOOSERS[name], arguments) if name in CHOOSERS else None,
            teacher_coeff=teacher_coeff,
            anchors_at_the_sampler=options.loss.anchor == "sampler",
            teacher_clip=teacher_clip,
            rejection=options.rejection if options.rejection.is_on else None,
            penalty_aggregation=penalty_aggregation,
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

    def with_importance(self, batch: Batch, logprobs: Tensor) -> Batch:
        """Add the importance weights as columns, for a batch of whole samples whose current `logprobs` are known."""
        assert self.correction
        columns = self.correction(batch.trained_only(), logprobs[batch["trained"]])
        return batch.with_columns(**{name: batch.from_trained(values) for name, values in columns.items()})

    def prepare(self, batch: Batch, policy: "Policy") -> Batch:
        """Add what a micro-batch cannot know, because it depends on the whole update."""
        if self._sees_whole_updates:
            batch = self._corrected(batch, policy)
        if self.penalty_aggregation:
            trained = batch.trained_only()
            scale = self.penalty_aggregation(batch=trained) / self.aggregation(batch=trained)
            batch = batch.with_columns(penalty_scale=batch.from_trained(scale))
        return batch

    def _corrected(self, batch: Batch, policy: "Policy") -> Batch:
        """Add normalised importance weights, and take out the tokens that leave the batch."""
        reads_current = any(part and part.numerator == "current" for part in (self.correction, self.rejection))
        if reads_current or "old_logprobs" not in batch.columns:
            logprobs = policy.forward(batch, "logprobs")["logprobs"]
        else:
            logprobs = batch["old_logprobs"]
        if self.correction and "importance_weight" not in batch.columns:
            batch = self.with_importance(batch, logprobs)
        if not (self.rejection and self.rejection.drops == "batch"):
            return batch
        is_rejected = self._rejected(batch.trained_only(), logprobs[batch["trained"]])
        batch = batch.with_scalars(rejected=is_rejected.double().mean().expand(len(batch)).clone())
        if is_rejected.all():  # they stay, without weights, or no token would be left to log that share
            return batch
        return batch.with_columns(trained=batch.from_trained(~is_rejected))

    def weights(self, batch: Batch) -> Tensor:
        if "rejected" in batch.scalars and (batch.scalars["rejected"] == 1).all():
            return torch.zeros(batch.num_tokens)
        weights = self.aggregation(batch=batch)
        has_other_terms = self.penalties or self.teacher_coeff or self.surrogate.function is surrogates.dro
        if has_other_terms or self.surrogate.custom or self._sees_whole_updates:
            return weights
        # A sample with no advantage has no gradient. It stays in the normaliser, and need not run.
        has_gradient = batch.has_nonzero("advantages")
        if "chosen" in batch.columns:
            has_gradient |= batch.has_nonzero("chosen")
        return weights.masked_fill_(batch.spread(~has_gradient), 0)

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        inputs = self._inputs(batch, outputs)
        logprobs = outputs["logprobs"].detach()
        old_logprobs = logprobs_of("old", batch, logprobs)
        terms = {"ratio": inputs["ratio"], "update_kl": k3(old_logprobs - logprobs)}
        terms |= self.surrogate.terms(len(old_logprobs), inputs)
        if self.correction:
            if "importance_weight" in batch.columns:
                terms |= {name: batch[name] for name in ("importance_weight", "importance_truncated")}
            else:
                terms |= self.correction(batch, logprobs)
            terms["loss"] = terms["loss"] * terms["importance_weight"]

        drops = self.rejection.drops if self.rejection else None
        if drops == "batch":  # `prepare` has taken them out, and noted their share
            terms["rejected"] = batch.spread(batch.scalars["rejected"].float())
        elif drops:
            terms["rejected"] = self._rejected(batch, logprobs)
        if drops == "policy_loss":
            terms["loss"] = terms["loss"].masked_fill(terms["rejected"], 0)
        for penalty in self.penalties:
            terms[penalty.name] = penalty(batch, outputs)
            terms["loss"] = terms["loss"] + penalty.coeff * batch.columns.get("penalty_scale", 1) * terms[penalty.name]
        if drops == "loss":
            terms["loss"] = terms["loss"].masked_fill(terms["rejected"], 0)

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

    @property
    def _sees_whole_updates(self) -> bool:
        """Whether a token's weight depends on the log-probs of other samples, even of those without an advantage."""
        normalizes = self.correction is not None and self.correction.normalizes
        return normalizes or (self.rejection is not None and self.rejection.drops == "batch")

    def _rejected(self, batch: Batch, logprobs: Tensor) -> Tensor:
        assert self.rejection
        gap = sampler_gap(batch, logprobs_of(self.rejection.numerator, batch, logprobs))
        return rejected(batch, gap, self.rejection)

    def _inputs(self, batch: Batch, outputs: Outputs) -> dict[str, Any]:
        """Return all that a surrogate can ask for by name."""
        advantages = batch["advantages"]
        if self.teacher_coeff:
            gap = logprobs_of("old", batch, outputs["logprobs"]) - batch["teacher_logprobs"]
            if "fixed_advantages" in batch.columns:  # a malformed reply's is its whole advantage
                gap = gap.masked_fill(batch["fixed_advantages"] != 0, 0)
            advantages = advantages - self.teacher_coeff * clipped(gap, self.teacher_clip)
        old_logprobs = logprobs_of("sampler" if self.anchors_at_the_sampler else "old", batch, outputs["logprobs"])
        return {
            **outputs,
            "old_logprobs": old_logprobs,
            "ratio": token_ratio(outputs["logprobs"], old_logprobs),
            "advantages": advantages,
            "reference_logprobs": batch.columns.get("reference_logprobs"),
            "batch": batch,
        }
