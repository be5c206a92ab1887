"""The loss of the RL algorithms: a surrogate, corrected for the sampler, plus penalties, under one aggregation."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from nemo_rl.algorithms.losses.aggregation import AGGREGATIONS, token_mean
from nemo_rl.algorithms.losses.covariance import CHOOSERS
from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.algorithms.losses.importance import TruncatedImportance, sampler_gap, token_ratio
from nemo_rl.algorithms.losses.penalties import Exact, Penalty, SampledKL, k3, kl_penalty
from nemo_rl.algorithms.losses.surrogates import PER_SEQUENCE, SURROGATES
from nemo_rl.batch import Batch
from nemo_rl.config.rl import RLConfig
from nemo_rl.models.policy.interface import Output, Outputs

INPUTS = ("logprobs", "old_logprobs", "ratio", "advantages", "entropy", "reference_logprobs", "batch")


@dataclass(frozen=True)
class PolicyGradientLoss:
    surrogate: Formula
    aggregation: Formula = field(default_factory=lambda: Formula(token_mean))
    penalties: tuple[Penalty, ...] = ()
    correction: TruncatedImportance | None = None  # for the sampler
    chooser: Formula | None = None  # of the tokens that the surrogate singles out
    teacher_coeff: float = 0.0  # of the log-ratio to a teacher, which each token's advantage loses
    anchors_at_the_sampler: bool = False
    whole_groups: ClassVar[bool] = False

    @classmethod
    def of(cls, options: RLConfig, algorithm: str = "grpo", max_new_tokens: int | None = None) -> "PolicyGradientLoss":
        own = options.loss
        inherited = {"clip_low": options.clip_ratio, "clip_high": options.clip_ratio, "normalizer": max_new_tokens}
        values = inherited | {name: value for name, value in own if value is not None}
        usual = "sequence_mean" if own.name in PER_SEQUENCE else "token_mean"
        penalties = kl_penalty(options.kl_coeff, options.kl_estimator), Exact(-options.entropy_coeff, "entropy")
        return cls(
            Formula.of(values, f"{algorithm}.loss", SURROGATES, INPUTS),
            Formula(AGGREGATIONS[usual if own.aggregation == "auto" else own.aggregation], values),
            tuple(penalty for penalty in penalties if penalty.coeff),
            TruncatedImportance.of(options),
            Formula(CHOOSERS[own.name], values) if own.name in CHOOSERS else None,
            anchors_at_the_sampler=own.anchor == "sampler",
        )

    def plus(self, penalty: Penalty) -> "PolicyGradientLoss":
        return replace(self, penalties=(*self.penalties, penalty))

    @property
    def needs(self) -> frozenset[Output]:
        names: list[Any] = ["logprobs", *self.surrogate.reads & {"entropy"}, *(each.needs for each in self.penalties)]
        return frozenset(names)

    @property
    def reads_the_reference(self) -> bool:
        """Whether it needs the column `reference_logprobs`."""
        return "reference_logprobs" in self.surrogate.reads or any(isinstance(p, SampledKL) for p in self.penalties)

    def with_chosen(self, update: Batch, logprobs: Tensor, seed: int) -> Batch:
        """Add the column `chosen`, from the policy's log-probs as they are now, before the update is split."""
        assert self.chooser
        places = update.token_indices(update.scalars["episode"].argsort(stable=True))  # whatever the update's order
        places = places[update["trained"][places]]
        tokens = Batch(torch.tensor([len(places)]), {name: own[places] for name, own in update.columns.items()}, {})
        chosen = places[self.chooser(**self._inputs(tokens, {"logprobs": logprobs[places]}), seed=seed)]
        return update.with_columns(chosen=torch.zeros_like(update["trained"]).index_fill(0, chosen, True))

    def weights(self, batch: Batch) -> Tensor:
        weights = self.aggregation(batch=batch)
        if self.penalties or self.teacher_coeff or self.surrogate.custom:
            return weights
        # A sample with no advantage has no gradient. It stays in the normaliser, and need not run.
        matters = (batch["advantages"] != 0) | batch.columns.get("chosen", False)
        return weights * batch.spread(batch.sum_per_sample(matters.long()) > 0)

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        inputs, old_logprobs = self._inputs(batch, outputs), _old_logprobs(batch, outputs)
        terms = {"ratio": inputs["ratio"], "update_kl": k3(old_logprobs - outputs["logprobs"].detach())}
        for name, term in self.surrogate.columns("loss", len(old_logprobs), **inputs).items():
            terms[f"terms/{name}" if self.surrogate.custom and name != "loss" else name] = term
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

    def _inputs(self, batch: Batch, outputs: Outputs) -> dict[str, Any]:
        logprobs, advantages = outputs["logprobs"], batch["advantages"]
        old_logprobs = _old_logprobs(batch, outputs)
        if self.teacher_coeff:
            advantages = advantages - self.teacher_coeff * (old_logprobs - batch["teacher_logprobs"])
        if self.anchors_at_the_sampler:
            old_logprobs = old_logprobs - sampler_gap(batch, old_logprobs)
        own = {"old_logprobs": old_logprobs, "ratio": token_ratio(logprobs, old_logprobs), "advantages": advantages}
        return {**outputs, **own, "reference_logprobs": batch.columns.get("reference_logprobs"), "batch": batch}


def _old_logprobs(batch: Batch, outputs: Outputs) -> Tensor:
    """Where a batch gets one update, the policy before the update is this very pass."""
    return batch.columns.get("old_logprobs", outputs["logprobs"].detach())
