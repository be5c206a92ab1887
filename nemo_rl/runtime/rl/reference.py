"""The model that the KL terms hold the policy close to."""

from dataclasses import dataclass

from nemo_rl.batch import Batch
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.weight_sync.reference import ReferenceSync


@dataclass(frozen=True)
class Reference:
    model: Policy
    is_the_policy: bool  # with its adapter off
    sync: ReferenceSync | None = None
    period: int = 0  # in steps

    def annotate(self, batch: Batch) -> Batch:
        outputs = self.model.forward(batch, "logprobs", adapted=not self.is_the_policy)
        return batch.with_columns(reference_logprobs=outputs["logprobs"])

    def refresh(self, step: int) -> None:
        """Once the policy has had this step's updates."""
        if self.sync and step % self.period == 0:
            self.sync.copy()
