"""The model that the KL terms hold the policy close to."""

from dataclasses import dataclass

from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.weight_sync.reference import ReferenceSync


@dataclass(frozen=True)
class Reference:
    model: Policy
    is_the_policy: bool = False  # with its adapter off
    sync: ReferenceSync | None = None  # copies the policy's weights to it
    period: int = 0  # of those copies, in steps

    def logprobs(self, batch: Batch) -> Tensor:
        return self.model.forward(batch, "logprobs", adapted=not self.is_the_policy)["logprobs"]

    def refresh(self, step: int) -> None:
        """Copy the policy's weights if that is due. The policy has had this step's updates."""
        if self.sync and step % self.period == 0:
            self.sync.copy()
