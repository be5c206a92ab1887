"""AdamW, with torch's fused kernel."""

from collections.abc import Sequence

import torch

from nemo_rl.models.policy.interface import OptimizerSpec, Part
from nemo_rl.models.policy.update_rules.chunks import chunks, masters_of, moments_of
from nemo_rl.models.policy.update_rules.moments import Moments

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW:
    """AdamW, which computes in fp32 and stores its moments in `dtype`. In fp32 it is exactly `torch.optim.AdamW`."""

    def __init__(self, parts: Sequence[Part], spec: OptimizerSpec, dtype: torch.dtype) -> None:
        self._parts = parts
        self._spec = spec
        self.state = Moments(MOMENTS, parts, dtype)

    def apply(self, learning_rate: float, step: int) -> None:
        spec = self._spec
        for chunk in chunks(self._parts):
            gradients = [piece.gradient for piece in chunk]
            steps = [gradients[0].new_full((), step)] * len(chunk)
            with (
                masters_of(chunk) as masters,
                moments_of(chunk, self.state["exp_avg"], step) as first_moments,
                moments_of(chunk, self.state["exp_avg_sq"], step) as second_moments,
            ):
                torch._fused_adamw_(
                    masters,
                    gradients,
                    first_moments,
                    second_moments,
                    [],  # AMSGrad's maxima
                    steps,
                    lr=learning_rate,
                    beta1=spec.betas[0],
                    beta2=spec.betas[1],
                    weight_decay=spec.weight_decay,
                    eps=spec.eps,
                    amsgrad=False,
                    maximize=False,
                )
