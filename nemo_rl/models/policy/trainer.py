"""One rank's part of one role's model: all that does not depend on the backend."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl.batch import Batch
from nemo_rl.checkpoint.files import Checksums
from nemo_rl.checkpoint.shards import Block, Lazy, Shard, Weights, cut, fill
from nemo_rl.checkpoint.tensors import open_shards, write_shards
from nemo_rl.distributed.buckets import Bucket, Entry
from nemo_rl.distributed.slot import Slot
from nemo_rl.errors import UserError
from nemo_rl.models import frozen_adapter
from nemo_rl.models.adapted_linear import add_frozen_adapter
from nemo_rl.models.huggingface import named_weights, shapes_of, skeleton
from nemo_rl.models.lora import SAMPLE, Lora
from nemo_rl.models.policy.adapters import adapters_off, dropping_out
from nemo_rl.models.policy.cpu_offload import CpuOffload
from nemo_rl.models.policy.divergence import Anchor
from nemo_rl.models.policy.flops import training_flops
from nemo_rl.models.policy.interface import Backend, Loss, ModelSpec, Output, Outputs, Part, Update
from nemo_rl.models.policy.optimizer import Optimizer
from nemo_rl.models.policy.row import Row
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.recompute import saving_few_activations
from nemo_rl.models.sizes import ModelSizes
from nemo_rl.models.weights import frozen_ranks, initial_weights
from nemo_rl.seeds import derive_seed

_PIECE_BYTES = 16 << 20


class Trainer:
    """All ranks make the same calls with as many micro-batches, some perhaps empty."""

    def __init__(self, spec: ModelSpec, slot: Slot, anchors: dict[str, Anchor]) -> None:
        """A rank's trainers share the `anchors`."""
        self._spec, self._slot, self._anchors = spec, slot, anchors
        weights = initial_weights(spec.recipe)  # first, since a Hub model's files decide whether its head is tied
        dtype, model = compute_dtype(spec.precision, slot.device), skeleton(spec.recipe.config())
        self._lora = lora = Lora(spec.recipe, model) if spec.recipe.lora.rank else None
        self._model_sizes = ModelSizes.of(model, lora)
        self._base_sample = lora.sample(frozen_adapter.merged(weights, model)) if lora else torch.empty(0)
        self._frozen_ranks = frozen_ranks(spec.recipe.name, spec.recipe.key, is_scalar=spec.recipe.head == "scalar")
        add_frozen_adapter(model, self._frozen_ranks)
        self._shapes = shapes_of(model) | (lora.shapes if lora else {})
        self._dtypes = {n: dtype if isinstance(t, nn.Parameter) else t.dtype for n, t in named_weights(model).items()}
        self._backend = backend = _build(spec, slot, model, lora)
        fill(_shards(backend.parts), weights | (lora.initial() if lora else {}))
        backend.refresh()
        self._parameters = CpuOffload(lambda: [*backend.model.parameters(), *(part.tensor for part in backend.parts)])
        self._buffers = CpuOffload(backend.gradient_buffers, keep_values=False)
        self._exporting: dict[str, list[Shard]] = defaultdict(list)
        if spec.optimizer:
            self._optimizer = Optimizer(backend, spec.optimizer, dtype, slot, bool(spec.offload.optimizer))

    @torch.no_grad()
    def forward(self, micro_batches: Sequence[Batch], needs: frozenset[Output], adapted: bool) -> list[Outputs]:
        """On the last stage, each micro-batch's outputs at its trained tokens. Unless `adapted`, an adapter is off."""
        self._parameters.fetch()
        with nullcontext() if adapted else adapters_off(self._backend.model):
            results = self._backend.infer(self._rows(micro_batches, needs), len(micro_batches))
        return [{name: output.cpu() for name, output in outputs.items()} for outputs in results]

    @torch.no_grad()
    def anchor(self, micro_batches: Sequence[Batch], output: Output, adapted: bool) -> None:
        """Leave this model's distributions for the trainer that computes `output` on the same micro-batches next."""
        self._parameters.fetch()
        self._anchors[output] = keeper = Anchor()
        rows = (replace(row, keeper=keeper) for row in self._rows(micro_batches, frozenset()))
        with nullcontext() if adapted else adapters_off(self._backend.model):
            self._backend.infer(rows, len(micro_batches))

    def train(self, micro_batches: Sequence[Batch], loss: Loss, learning_rate: float) -> Update:
        """One optimizer step. The tokens' weights are in the column `weight`."""
        self._parameters.fetch()
        self._buffers.fetch()
        if not self._spec.offload.optimizer:
            self._optimizer.cpu_offload.fetch()
        scale = self._optimizer.loss_scale
        while True:
            sums = self._accumulate(micro_batches, loss)
            grad_norm = self._optimizer.step(learning_rate)
            if math.isfinite(grad_norm) or not self._optimizer.back_off():
                break
        if not math.isfinite(grad_norm):  # the scale was not to blame
            self._optimizer.loss_scale = scale
        flops = sums.pop("flops", 0.0) * self._spec.layout.sizes.context
        return Update(sums.pop("loss", 0.0), sums, grad_norm, flops)

    def begin_export(self, with_base: bool) -> list[Entry]:
        """List the adapters' tensors, and then, `with_base`, the model's own by their names in transformers."""
        self._note_shards()
        trained = self._lora.shapes if self._lora else {}
        names = [name for name in self._shapes if name in trained or frozen_adapter.is_factor(name)]
        if with_base:
            names = list(dict.fromkeys([*names, *self._shapes]))
        return [Entry(name, tuple(self._shapes[name]), self._dtypes.get(name, torch.float32)) for name in names]

    @torch.no_grad()
    def export(self, bucket: Bucket) -> Tensor:
        """Each value is on one leading rank and 0 on the others, so one sum serves every layout."""
        buffer, is_split = bucket.allocate(self._slot.device), self._slot.world_size > 1
        if is_split:
            buffer.zero_()
        for name, whole in bucket.views(buffer).items():
            for shard in self._exporting[name]:
                _cast_into(whole[shard.box], self._parameters.readable(shard.tensor))
        if is_split:
            dist.all_reduce(buffer)
        return buffer

    def take(self, weights: dict[str, Tensor]) -> None:
        """Some whole tensors of another role's export, into a frozen model."""
        self._parameters.fetch()
        own = (shard for shard in _shards(self._backend.parts) if shard.name in weights)
        fill(own, {name: Lazy.of(tensor) for name, tensor in weights.items()})

    def release(self) -> None:
        """Hand back the device memory that is not needed between calls."""
        self._buffers.park()
        if self._spec.offload.parameters:
            self._note_shards()
            self._parameters.park()
            if self._spec.optimizer:
                self._optimizer.cpu_offload.park()
        self.empty_cache()

    def empty_cache(self) -> None:
        if self._slot.device.type == "cuda":
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def save(self, folder: Path, with_optimizer: bool, in_background: bool) -> None:
        parts = [part for part in self._saved_parts() if part.leads]
        with self._fetched():
            sample = self._on_rank_0({SAMPLE: self._base_sample} if self._lora else {})
            own = [shard for shard in _shards(parts) if not self._lora or shard.name in self._lora.shapes]
            contents = {folder / "weights": [*own, *sample]}
            if with_optimizer and self._spec.optimizer:
                contents[folder / "optimizer"] = [*self._moments(parts), *self._on_rank_0(self._optimizer.counters())]
            self._writing = write_shards(contents, self._slot.rank, in_background)

    def saved(self) -> Checksums | None:
        """This rank's files of the last save, once they are on the disk."""
        return self._writing.result() if self._writing.done() else None

    def load(self, folder: Path, with_optimizer: bool, strict: bool) -> list[str]:
        """Return the tensors that keep their initial values."""
        parts = self._saved_parts()
        if self._lora:
            shapes = self._lora.shapes
            weights = self._lora.open(folder / "weights", self._base_sample, strict=strict)
        else:
            shapes = self._shapes
            weights = self._open_whole_model(folder, strict)
        with self._fetched():
            fill((shard for shard in _shards(parts) if shard.name in weights), weights)
            self._backend.refresh()
            if with_optimizer and self._spec.optimizer:
                moments = [shard for shard in self._moments(parts) if shard.name.partition(".")[2] in weights]
                counters = {name: tuple(counter.shape) for name, counter in self._optimizer.counters().items()}
                state = open_shards(folder / "optimizer", {shard.name: shard.shape for shard in moments} | counters)
                fill(moments, state)
                self._optimizer.set_counters(**{name: state[name].whole() for name in counters})
        return [name for name in shapes if name not in weights]

    def _open_whole_model(self, folder: Path, strict: bool) -> Weights:
        """Weights that were saved without a frozen adapter are the whole model, so ours becomes 0."""
        saved_ranks = frozen_adapter.saved_ranks(folder)
        if saved_ranks and saved_ranks != self._frozen_ranks:
            raise UserError(f"{self._spec.recipe.key}: the run in {folder.parent} began with another adapter than this")
        unsaved = [name for name in self._shapes if frozen_adapter.is_factor(name) and not saved_ranks]
        zeros = {name: Lazy.of(torch.zeros(self._shapes[name])) for name in unsaved}
        shapes = {name: shape for name, shape in self._shapes.items() if name not in zeros}
        return open_shards(folder / "weights", shapes, strict=strict) | zeros

    @contextmanager
    def _fetched(self) -> Iterator[None]:
        with (
            self._parameters.fetched(),
            self._optimizer.cpu_offload.fetched() if self._spec.optimizer else nullcontext(),
        ):
            yield

    def _moments(self, parts: Sequence[Part]) -> list[Shard]:
        return [shard for part in parts if part.trained for shard in self._optimizer.moments(part)]

    def _rows(self, micro_batches: Sequence[Batch], needs: frozenset[Output]) -> Iterator[Row]:
        anchors: dict[str, Anchor] = {
            name: self._anchors[name].from_the_start() for name in self._anchors if name in needs
        }
        return (replace(self._backend.make_row(micro, needs), anchors=anchors) for micro in micro_batches)

    def _accumulate(self, micro_batches: Sequence[Batch], loss: Loss) -> dict[str, float]:
        device, backend = self._slot.device, self._backend
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64, device=device))

        def objective(row: Row, outputs: Outputs) -> Tensor:
            trained = row.batch.trained_only().to(device)
            terms = loss.terms(trained, outputs)
            terms["loss"] = terms["loss"] * trained["weight"]
            for name, term in terms.items():
                sums[name] += (term.detach() * (1 if name == "loss" else trained["share"].double())).sum(
                    dtype=torch.float64
                )
            sums["flops"] += training_flops(self._model_sizes, row)
            return terms["loss"].sum()

        # Ranks that hold the same activations must drop the same ones.
        copies = self._spec.layout.sizes.tensor // backend.make_row.multiple
        seed = derive_seed(self._spec.recipe.seed, "dropout", self._optimizer.updates, self._slot.rank // copies)
        with dropping_out(backend.model, device, seed), saving_few_activations(bool(self._spec.offload.activations)):
            rows = self._rows(micro_batches, loss.needs)
            backend.accumulate(rows, len(micro_batches), objective, self._optimizer.loss_scale)
        return {name: float(total) for name, total in sums.items()}

    def _note_shards(self) -> None:
        """A view can be taken only of memory that is there. It stays good for reading once that is parked."""
        if not self._parameters.is_parked:
            self._exporting.clear()
            for shard in _shards([part for part in self._backend.parts if part.leads]):
                self._exporting[shard.name].append(shard)

    def _saved_parts(self) -> list[Part]:
        return [part for part in self._backend.parts if part.trained or not (self._lora and self._spec.optimizer)]

    def _on_rank_0(self, tensors: dict[str, Tensor]) -> list[Shard]:
        own = tensors.items() if self._slot.rank == 0 else ()
        return [shard for name, tensor in own for shard in cut(Block.whole(name, tensor.shape), tensor)]


def _cast_into(target: Tensor, source: Tensor) -> None:
    """With `non_blocking`, what is parked is cast on the GPU, which takes a copy there of each piece."""
    target, pieces = torch.atleast_1d(target), 1 + source.nbytes // _PIECE_BYTES
    for to, piece in zip(target.chunk(pieces), source.expand_as(target).chunk(pieces), strict=True):
        to.copy_(piece, non_blocking=True)


def _shards(parts: Sequence[Part]) -> Iterator[Shard]:
    return (shard for part in parts for shard in part.cut(part.tensor))


def _build(spec: ModelSpec, slot: Slot, model: nn.Module, lora: Lora | None) -> Backend:
    if spec.backend:
        return spec.backend(spec=spec, slot=slot, model=model, lora=lora)
    if spec.layout.backend == "megatron":
        from nemo_rl.models.policy.megatron.backend import MegatronBackend

        return MegatronBackend(spec, slot, model, lora)

    from nemo_rl.models.policy.dtensor.backend import DTensorBackend

    return DTensorBackend(spec, slot, model, lora)
