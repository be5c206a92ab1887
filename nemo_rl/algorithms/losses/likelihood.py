"""The loss of SFT."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.models.policy.interface import Output, Outputs


@dataclass(frozen=True)
class NegativeLogLikelihood:
    """The mean over all trained tokens of an update."""

    needs: ClassVar[frozenset[Output]] = frozenset({"logprobs"})
    whole_groups: ClassVar[bool] = False

    def weights(self, batch: Batch) -> Tensor:
        return torch.ones(len(batch["tokens"])) / len(batch["tokens"])

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        return {"loss": -outputs["logprobs"]}
