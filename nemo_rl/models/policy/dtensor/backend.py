"""The DTensor backend's micro-batch loop."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.batch import Batch
from nemo_rl.checkpoint.tensors import load_tensors, save_tensors
from nemo_rl.distributed.slot import Slot
from nemo_rl.models.assembly import assemble
from nemo_rl.models.huggingface import decoder_layers
from nemo_rl.models.policy.dtensor.masters import Masters
from nemo_rl.models.policy.dtensor.optimizer import Optimizer, whole
from nemo_rl.models.policy.dtensor.scorer import Scorer, inputs_of
from nemo_rl.models.policy.interface import Loss, ModelSpec, Output, Outputs, Update
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.recompute import recomputing_cheap_activations


class DTensorBackend:
    def __init__(self, spec: ModelSpec, slot: Slot) -> None:
        self._slot = slot
        self._dtype = compute_dtype(spec.precision, slot.device)
        model, self._adapter = assemble(spec.recipe)
        if not spec.optimizer:
            model.requires_grad_(False)
        self._scorer = Scorer(model, spec.temperature)
        if spec.gradient_checkpointing:  # transformers' own switch works only with dropout on
            for layer in decoder_layers(model):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self._masters = Masters(self._scorer, self._dtype, slot)
        if spec.optimizer:
            self._optimizer = Optimizer(self._masters.tensors, spec.optimizer, self._dtype)

    @torch.no_grad()
    def forward(self, micro_batches: Sequence[Batch], needs: frozenset[Output], adapted: bool) -> list[Outputs]:
        with self._adapter.off() if self._adapter and not adapted else nullcontext():
            results = [self._scorer(*inputs_of(micro), needs) for micro in micro_batches]
        return [{name: output.cpu() for name, output in outputs.items()} for outputs in results]

    def train(self, micro_batches: Sequence[Batch], loss: Loss, learning_rate: float) -> Update:
        scale = self._optimizer.loss_scale
        while True:
            occasion = self._optimizer.updates, self._slot.rank
            with self._adapter.dropping_out(self._slot.device, *occasion) if self._adapter else nullcontext():
                sums = self._accumulate(micro_batches, loss)
            grad_norm = self._optimizer.step(learning_rate)
            if math.isfinite(grad_norm) or not self._optimizer.back_off():
                break
        if not math.isfinite(grad_norm):  # the scale was not to blame
            self._optimizer.loss_scale = scale
        self._masters.refresh()
        return Update(sums.pop("loss"), sums, grad_norm)

    def _accumulate(self, micro_batches: Sequence[Batch], loss: Loss) -> dict[str, float]:
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64, device=self._slot.device))
        for micro in micro_batches:
            trained = micro.trained_only().to(self._slot.device)
            with recomputing_cheap_activations():
                outputs = self._scorer(*inputs_of(micro), loss.needs)
            terms = loss.terms(trained, outputs)
            terms["loss"] = terms["loss"] * trained["weight"]
            (terms["loss"].sum() * self._optimizer.loss_scale).backward()
            for name, term in terms.items():
                sums[name] += (term.detach() * (1 if name == "loss" else trained["share"])).sum(dtype=torch.float64)
        return {name: float(total) for name, total in sums.items()}

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        masters = self._masters.tensors
        if self._adapter:
            for name, weight in self._adapter.merged(masters, whole):
                yield name, weight.detach().to(self._dtype if weight.is_floating_point() else weight.dtype)
            return
        for name, master in masters.items():
            yield name, whole(master.detach().to(self._dtype) if master.requires_grad else master.detach())

    def release(self) -> None:
        if self._slot.device.type == "cuda":
            torch.cuda.empty_cache()

    def save(self, folder: Path) -> None:
        (self._adapter.save if self._adapter else save_tensors)(
            self._masters.tensors, folder / "weights", self._slot.rank
        )
        save_tensors(self._optimizer.state_dict(), folder / "optimizer", self._slot.rank)

    def load(self, folder: Path) -> None:
        (self._adapter.load if self._adapter else load_tensors)(self._masters.tensors, folder / "weights")
        self._masters.refresh()
        state = self._optimizer.state_dict()
        load_tensors(state, folder / "optimizer")
        self._optimizer.load_state_dict(state)
