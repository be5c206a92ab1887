"""The loss whose gradient a rehearsal compares with transformers'. Workers import this, so it imports little."""

from dataclasses import dataclass

from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.models.policy.interface import Loss, Output, Outputs


@dataclass(frozen=True)
class ProbeLoss(Loss):
    """The mean of some outputs, each token's multiplied by the batch's column `factor`.

    With random factors every weight has a gradient, which a reward of 0 would not give it.
    """

    outputs: frozenset[Output]

    @property
    def needs(self) -> frozenset[Output]:
        return self.outputs

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        return {"loss": batch["factor"] * sum(outputs[name] for name in sorted(self.outputs))}
