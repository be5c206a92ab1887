"""The optimizer step for any backend: gradient clipping, fp16 loss scaling and AdamW's state."""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm

from nemo_rl.checkpoint.shards import Shard
from nemo_rl.distributed.slot import Slot
from nemo_rl.models.policy.cpu_offload import CpuOffload, local
from nemo_rl.models.policy.interface import Backend, OptimizerSpec, Part

MOMENTS = ("exp_avg", "exp_avg_sq")
_INITIAL_LOSS_SCALE = 2.0**16
_UPDATES_PER_DOUBLING = 200


class Optimizer:
    """Wraps a backend's AdamW optimizers. It never applies a gradient that is not finite."""

    def __init__(self, backend: Backend, spec: OptimizerSpec, dtype: torch.dtype, slot: Slot, offload: bool) -> None:
        self._backend = backend
        self._slot = slot
        self._masters = [part for part in backend.parts if part.trained]
        self._max_grad_norm = spec.max_grad_norm or math.inf
        self._groups = [group for adamw in backend.optimizers for group in adamw.param_groups]
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        # AdamW creates its state at the first step. Create it now, so that a checkpoint can be loaded into it.
        for adamw in backend.optimizers:
            for group in adamw.param_groups:
                for master in group["params"]:
                    step = torch.zeros((), device=master.device if group.get("fused") else "cpu")
                    moments = {moment: torch.zeros_like(master) for moment in MOMENTS}
                    self._state[master] = adamw.state[master] = moments | {"step": step}
        self.cpu_offload = CpuOffload(lambda: (state[moment] for state in self._state.values() for moment in MOMENTS))
        if offload:
            self.cpu_offload.offload()
        self.updates = 0
        self._scales_loss = dtype == torch.float16  # small gradients underflow in fp16
        self.loss_scale = _INITIAL_LOSS_SCALE if self._scales_loss else 1.0

    def step(self, learning_rate: float) -> float:
        """Apply and clear the gradients, and return their norm before clipping."""
        norm = self._norm() / self.loss_scale
        if math.isfinite(norm):
            factor = min(1.0, self._max_grad_norm / (norm + 1e-6)) / self.loss_scale
            if factor != 1 and (gradients := _gradients(self._masters)):
                torch._foreach_mul_(gradients, factor)
            for group in self._groups:
                group["lr"] = learning_rate
            with self.cpu_offload.on_device():
                self._backend.step()
            self.updates += 1
            if self._scales_loss and self.updates % _UPDATES_PER_DOUBLING == 0:
                self.loss_scale = min(2 * self.loss_scale, _INITIAL_LOSS_SCALE)
        self.clear_gradients()
        return norm

    def clear_gradients(self) -> None:
        for part in self._masters:
            part.tensor.grad = None

    def lower_loss_scale(self) -> bool:
        """Lower the loss scale after a gradient that was not finite. Return False if it is already 1."""
        if self.loss_scale == 1:
            return False
        self.loss_scale /= 4 if self.loss_scale >= 4 else 2
        return True

    def moments(self, part: Part) -> Iterator[Shard]:
        """Yield this rank's shards of AdamW's moments for a part, under their names in a checkpoint."""
        for moment in MOMENTS:
            for shard in part.cut(self._state[part.tensor][moment]):
                yield shard._replace(name=f"{moment}.{shard.name}")

    def counters(self) -> dict[str, Tensor]:
        """Return the scalar state that a checkpoint stores."""
        return {"updates": torch.tensor([self.updates]), "loss_scale": torch.tensor([self.loss_scale])}

    def set_counters(self, updates: Tensor, loss_scale: Tensor) -> None:
        """Restore the state that `counters` returned."""
        self.updates = int(updates)
        if self._scales_loss:
            self.loss_scale = float(loss_scale)
        for state in self._state.values():
            state["step"].fill_(self.updates)
        for group in self._groups:  # Transformer Engine's and Apex's AdamW keep the step here
            group["step"] = self.updates

    def _norm(self) -> float:
        """Return the global gradient norm. A value that several ranks hold is counted once."""
        own = get_total_norm(_gradients([part for part in self._masters if part.is_first_copy]))
        square = own.to(self._slot.device, torch.float64).square()
        if self._slot.world_size > 1:
            dist.all_reduce(square)
        return math.sqrt(square)


def _gradients(parts: list[Part]) -> list[Tensor]:
    return [local(part.tensor.grad) for part in parts if part.tensor.grad is not None]
