"""LoRA for stacked experts, as both the trainer and the built-in engine compute it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.models.experts.stacked import ALIGNMENT, ExpertGroups


class ExpertAdapter(nn.Module):
    """The LoRA factors of one projection: A is [experts, rank, inputs], and B is [experts, outputs, rank].

    `adapted_layers.py` gives it a frozen pair of factors, a trained pair, or both.
    """

    def forward(self: Any, groups: ExpertGroups, rows: Tensor, outputs: Tensor) -> Tensor:
        """Return the projection's `outputs` for `rows` with the adapter's change added, in fp32.

        A small change is lost when it is added to a bf16 number and rounded again (see `adapted_linear.py`), and a
        grouped product has no accumulator to add it into. So the sum stays in fp32 until the activation or the router's
        weight has been applied. After that, rounding is as likely to enlarge the change as to shrink it.
        """
        outputs = outputs.float()  # also with the adapter off, which must equal an adapter of zeros
        if hasattr(self, "frozen_lora_A"):
            outputs = outputs + _low_rank_product(groups, rows, self.frozen_lora_A.weight, self.frozen_lora_B.weight)
        if hasattr(self, "lora_A") and not self._disable_adapters:
            change = _low_rank_product(groups, self.lora_dropout(rows), self.lora_A.weight, self.lora_B.weight)
            outputs = outputs.add(change, alpha=self.lora_scaling)
        return outputs


def _low_rank_product(groups: ExpertGroups, rows: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Multiply each row with its expert's A and then its B. Zeros pad the rank to one that CUDA's kernel takes."""
    padding = -a.shape[1] % ALIGNMENT
    if padding:
        a = F.pad(a, (0, 0, 0, padding))
        b = F.pad(b, (0, padding))
    return groups.product(groups.product(rows, a), b)
