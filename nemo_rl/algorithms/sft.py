"""Supervised fine-tuning: raise the likelihood of the assistant's turns, or of plain text.

loss = the mean over the trained tokens of -log policy(token | the tokens before it)

With `sft.teacher`, the same loop distils: the loss is the divergence from the teacher at those tokens.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.batch import Batch
from nemo_rl.models.policy.interface import Loss, Output, Outputs

if TYPE_CHECKING:
    from nemo_rl.runtime.supervised.run import SupervisedRun

INPUTS = ("logprobs", "entropy", "reference_logprobs", "batch")


def sft(run: "SupervisedRun") -> None:
    """Fine-tune the policy. The run logs, validates and saves between the steps."""
    for _ in run.steps():
        batch = run.next_batch()
        run.log(run.policy.train(batch, run.loss))


class NegativeLogLikelihood(Loss):
    """The loss of SFT: the mean of `-logprobs` over all trained tokens of an update."""

    @property
    def replays_cut_offs(self) -> bool:
        """False: fine-tuning on samples raises their likelihood among all tokens, however they were drawn."""
        return False

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        return {"loss": -outputs["logprobs"]}


@dataclass(frozen=True, kw_only=True)
class DistillationLoss(Loss):
    """The mean over all trained tokens of the divergence from the teacher, which the config's `teacher` describes.

    The arguments are keys of `sft.teacher`, such as `DistillationLoss(coeff=0.5, sft_loss_weight=0.5)`.
    """

    coeff: float = 1.0
    sft_loss_weight: float = 0.0
    needs: ClassVar[frozenset[Output]] = frozenset({"logprobs", "teacher_kl"})
    replays_cut_offs: ClassVar[bool] = False

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        sft_loss = -outputs["logprobs"]
        loss = self.coeff * outputs["teacher_kl"] + self.sft_loss_weight * sft_loss
        return {"loss": loss, "teacher_kl": outputs["teacher_kl"], "sft_loss": sft_loss}


@dataclass(frozen=True)
class CustomTokenLoss(Loss):
    """The mean over all trained tokens of the user's function in `sft.loss.name`."""

    formula: Formula

    @property
    def needs(self) -> frozenset[Output]:
        return frozenset({"logprobs", "entropy"} if "entropy" in self.formula.reads else {"logprobs"})

    @property
    def compares_with(self) -> frozenset[str]:
        return frozenset({"reference"} if "reference_logprobs" in self.formula.reads else ())

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        inputs = {**outputs, "reference_logprobs": batch.columns.get("reference_logprobs"), "batch": batch}
        return self.formula.terms(len(batch["tokens"]), inputs)
