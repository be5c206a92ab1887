"""DPO (Rafailov et al. 2023): make the chosen response likelier than the rejected, against the initial model.

reward(response) = beta * (log policy(response) - log reference(response))
loss             = the mean over the pairs of -log sigmoid(reward(chosen) - reward(rejected))

SimPO, CPO and ORPO run this same loop, with the losses in losses/reference_free.py.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from torch import Tensor

from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.algorithms.losses.pairs import PairLoss, Pairs, comparison, logistic_loss
from nemo_rl.algorithms.losses.penalties import k3
from nemo_rl.batch import Batch
from nemo_rl.models.policy.interface import Outputs

if TYPE_CHECKING:
    from nemo_rl.runtime.supervised.run import SupervisedRun

INPUTS = (
    "chosen_logprobs",
    "rejected_logprobs",
    "reference_chosen_logprobs",
    "reference_rejected_logprobs",
    "chosen_lengths",
    "rejected_lengths",
    "beta",
)


def dpo(run: "SupervisedRun") -> None:
    """Train the policy on preference pairs. The run logs, validates and saves between the steps."""
    for _ in run.steps():
        # If the loss reads `reference_logprobs`, the batch has them: the run computed them before the first update.
        pairs = run.next_batch()
        run.log(run.policy.train(pairs, run.loss))


@dataclass(frozen=True, kw_only=True)
class DPOLoss(PairLoss):
    """The loss of DPO or IPO, for a batch of pairs that has the column `reference_logprobs`.

    The arguments are the keys of the config's `dpo` section, such as `DPOLoss(beta=0.05, sft_loss_weight=0.2)`.
    """

    beta: float = 0.1
    preference_loss: Literal["dpo", "ipo"] = "dpo"
    label_smoothing: float = 0.0
    preference_loss_weight: float = 1.0
    preference_average_log_probs: bool | None = None
    sft_loss_weight: float = 0.0
    sft_average_log_probs: bool = False
    reference_policy_kl_penalty: float = 0.0
    custom: Formula | None = None  # the user's function in `dpo.loss.name`, in place of `preference_loss`
    compares_with: ClassVar[frozenset[str]] = frozenset({"reference"})

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        pairs = Pairs(batch)
        logprobs = outputs["logprobs"]
        log_ratio = logprobs - batch["reference_logprobs"]

        per_response = pairs.mean if self._averages_logprobs else pairs.sum
        chosen_reward, rejected_reward = self.beta * per_response(log_ratio)
        terms = comparison(chosen_reward, rejected_reward)
        if self.custom:
            terms |= self._custom_terms(self.custom, pairs, logprobs, batch["reference_logprobs"])
            terms["preference_loss"] = terms.pop("loss")
        else:
            terms["preference_loss"] = self._preference_loss(chosen_reward - rejected_reward)

        # Two optional terms, on the chosen response alone.
        per_response = pairs.mean if self.sft_average_log_probs else pairs.sum
        terms["sft_loss"] = -per_response(logprobs)[0]
        terms["kl"] = pairs.mean(k3(log_ratio))[0]
        terms["loss"] = (
            self.preference_loss_weight * terms["preference_loss"]
            + self.sft_loss_weight * terms["sft_loss"]
            + self.reference_policy_kl_penalty * terms["kl"]
        )
        return {name: pairs.spread(term) for name, term in terms.items()}

    @property
    def _averages_logprobs(self) -> bool:
        if self.preference_average_log_probs is None:
            return self.preference_loss == "ipo"
        return self.preference_average_log_probs

    def _preference_loss(self, margin: Tensor) -> Tensor:
        if self.preference_loss == "ipo":  # Azar et al. 2023
            return ((margin - 0.5) / self.beta).square()
        return logistic_loss(margin, self.label_smoothing)

    def _custom_terms(self, formula: Formula, pairs: Pairs, logprobs: Tensor, reference: Tensor) -> dict[str, Tensor]:
        per_response = pairs.mean if self._averages_logprobs else pairs.sum
        values = (*per_response(logprobs), *per_response(reference), *pairs.lengths, self.beta)
        return formula.terms(pairs.count, dict(zip(INPUTS, values, strict=True)), unit="pairs")
