"""The optimizer step for any backend: gradient clipping, fp16 loss scaling and the state to save."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm

from nemo_rl.checkpoint.shards import Shard
from nemo_rl.checkpoint.tensors import open_shards
from nemo_rl.distributed.slot import Slot
from nemo_rl.models.policy.cpu_offload import CpuOffload, local
from nemo_rl.models.policy.interface import Backend, OptimizerSpec, Part

_INITIAL_LOSS_SCALE = 2.0**16
_UPDATES_PER_DOUBLING = 200


class Optimizer:
    """Wraps a backend's update rules. It never applies a gradient that is not finite."""

    def __init__(self, backend: Backend, spec: OptimizerSpec, dtype: torch.dtype, slot: Slot, offload: bool) -> None:
        self._backend = backend
        self._slot = slot
        self._masters = [part for part in backend.parts if part.trained]
        self._max_grad_norm = spec.max_grad_norm or math.inf
        self._states = [rule.state for rule in backend.updater.rules]
        self.cpu_offload = CpuOffload(self._tensors)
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
            self._backend.updater.learning_rate = learning_rate
            self._backend.updater.step = self.updates + 1
            with self.cpu_offload.on_device():
                self._backend.step()
            self.updates += 1
            if self._scales_loss and self.updates % _UPDATES_PER_DOUBLING == 0:
                self.loss_scale = min(2 * self.loss_scale, _INITIAL_LOSS_SCALE)
        self.clear_gradients()
        return norm

    def clear_gradients(self) -> None:
        for part in self._masters:
            part.master.grad = None

    def lower_loss_scale(self) -> bool:
        """Lower the loss scale after a gradient that was not finite. Return False if it is already 1."""
        if self.loss_scale == 1:
            return False
        self.loss_scale /= 4 if self.loss_scale >= 4 else 2
        return True

    def shards(self) -> Iterator[Shard]:
        """Yield the shards of the update rules' state that this rank writes to a checkpoint."""
        for state in self._states:
            yield from state.shards()

    def load(self, folder: Path, weights: set[str]) -> None:
        """Load the counters, and the state of the named weights, from a checkpoint's folder for the optimizer."""
        for state in self._states:
            state.load(folder, weights)
        counters = open_shards(folder, {name: tuple(counter.shape) for name, counter in self.counters().items()})
        self.set_counters(**{name: counter.whole() for name, counter in counters.items()})

    def counters(self) -> dict[str, Tensor]:
        """Return the scalar state that a checkpoint stores."""
        return {"updates": torch.tensor([self.updates]), "loss_scale": torch.tensor([self.loss_scale])}

    def set_counters(self, updates: Tensor, loss_scale: Tensor) -> None:
        """Restore the state that `counters` returned."""
        self.updates = int(updates)
        if self._scales_loss:
            self.loss_scale = float(loss_scale)

    def _tensors(self) -> list[Tensor]:
        """Return the memory that only the step needs: the rules' state and the remainders of split masters."""
        remainders = [part.split.remainder for part in self._masters if part.split]
        return remainders + [tensor for state in self._states for tensor in state.tensors()]

    def _norm(self) -> float:
        """Return the global gradient norm. A value that several ranks hold is counted once."""
        own = get_total_norm(_gradients([part for part in self._masters if part.is_first_copy]))
        square = own.to(self._slot.device, torch.float64).square()
        if self._slot.world_size > 1:
            dist.all_reduce(square)
        return math.sqrt(square)


def _gradients(parts: list[Part]) -> list[Tensor]:
    return [local(part.master.grad) for part in parts if part.master.grad is not None]
