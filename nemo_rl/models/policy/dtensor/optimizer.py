"""AdamW with clipping, which never applies a gradient that is not finite."""

import math

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

from nemo_rl.models.policy.interface import OptimizerSpec

_MOMENTS = ("exp_avg", "exp_avg_sq")
_FIRST_SCALE = 2.0**16
_UPDATES_PER_DOUBLING = 200


class Optimizer:
    def __init__(self, masters: dict[str, Tensor], spec: OptimizerSpec, dtype: torch.dtype) -> None:
        self._masters = {name: tensor for name, tensor in masters.items() if tensor.requires_grad}
        self._max_grad_norm = spec.max_grad_norm or math.inf
        self._adamw = torch.optim.AdamW(
            self._masters.values(), betas=spec.betas, eps=spec.eps, weight_decay=spec.weight_decay, fused=True
        )
        for master in self._masters.values():  # at once, so that a checkpoint has something to load into
            moments = {moment: torch.zeros_like(master) for moment in _MOMENTS}
            self._adamw.state[master] = moments | {"step": torch.zeros((), device=master.device)}
        self.updates = 0
        self._scales_loss = dtype == torch.float16  # small gradients underflow in fp16
        self.loss_scale = _FIRST_SCALE if self._scales_loss else 1.0

    def step(self, learning_rate: float) -> float:
        """Apply and clear the gradients, and return their norm before clipping."""
        gradients = [master.grad for master in self._masters.values() if master.grad is not None]
        norm = float(whole(get_total_norm(gradients))) / self.loss_scale
        if math.isfinite(norm):
            factor = min(1.0, self._max_grad_norm / (norm + 1e-6)) / self.loss_scale
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            self._adamw.param_groups[0]["lr"] = learning_rate
            self._adamw.step()
            self.updates += 1
            if self._scales_loss and self.updates % _UPDATES_PER_DOUBLING == 0:
                self.loss_scale = min(2 * self.loss_scale, _FIRST_SCALE)
        self._adamw.zero_grad()
        return norm

    def back_off(self) -> bool:
        """After a gradient that was not finite: lower the loss scale, if that can be to blame."""
        if self.loss_scale == 1:
            return False
        self.loss_scale /= 4 if self.loss_scale >= 4 else 2
        return True

    def state_dict(self) -> dict[str, Tensor]:
        """The moments are the live tensors, so loading into them is enough; the counters need `load_state_dict`."""
        state = self._adamw.state
        moments = {f"{kind}.{name}": state[master][kind] for name, master in self._masters.items() for kind in _MOMENTS}
        return moments | {"updates": torch.tensor([self.updates]), "loss_scale": torch.tensor([self.loss_scale])}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.updates = int(state["updates"])
        if self._scales_loss:
            self.loss_scale = float(state["loss_scale"])
        for entry in self._adamw.state.values():
            entry["step"].fill_(self.updates)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
