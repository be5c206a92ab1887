"""The critic's loss."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from nemo_rl.algorithms.losses.aggregation import token_mean
from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.batch import Batch
from nemo_rl.models.policy.interface import Output, Outputs


@dataclass(frozen=True)
class ValueLoss:
    """Half the larger squared error, of the value and of the value kept near the step's first."""

    clip_ratio: float | None
    aggregation: Formula = field(default_factory=lambda: Formula(token_mean))
    needs: ClassVar[frozenset[Output]] = frozenset({"values"})
    whole_groups: ClassVar[bool] = False

    def weights(self, batch: Batch) -> Tensor:
        return self.aggregation(batch=batch)

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        values, old, reach = outputs["values"], batch["values"], self.clip_ratio or torch.inf
        plain = (values - batch["returns"]).square()
        clipped = (values.clamp(old - reach, old + reach) - batch["returns"]).square()
        return {"loss": torch.maximum(plain, clipped) / 2, "clip_fraction": clipped > plain}
