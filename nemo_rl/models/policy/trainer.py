"""The trainer: one rank's part of one model, with everything that does not depend on the backend."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl.checkpoint.files import Checksums
from nemo_rl.checkpoint.shards import Block, LazyTensor, Shard, Weights, cut, fill
from nemo_rl.checkpoint.tensors import open_shards, write_shards
from nemo_rl.distributed.buckets import Bucket, Entry
from nemo_rl.distributed.slot import Slot
from nemo_rl.errors import UserError
from nemo_rl.models import frozen_adapter
from nemo_rl.models.adapted_layers import add_frozen_adapter
from nemo_rl.models.experts.routing import RouteReplay
from nemo_rl.models.four_bit.layers import codes_and_scales, formats_in, use_four_bit_layers
from nemo_rl.models.huggingface import named_weights, shapes_of, skeleton
from nemo_rl.models.lora import SAMPLE, Lora
from nemo_rl.models.policy.adapters import adapters_off, lora_dropout_on
from nemo_rl.models.policy.cpu_offload import CpuOffload
from nemo_rl.models.policy.divergence import Divergence
from nemo_rl.models.policy.flops import training_flops
from nemo_rl.models.policy.interface import (
    NOT_APPLIED,
    Backend,
    Loss,
    ModelSpec,
    Output,
    Outputs,
    Part,
    Update,
    checked_terms,
)
from nemo_rl.models.policy.optimizer import Optimizer
from nemo_rl.models.policy.parts import fill_parts, saved_shards
from nemo_rl.models.policy.reference_states import ReferenceStates
from nemo_rl.models.policy.router_bias import ExpertLoads, RouterBiases, imbalance
from nemo_rl.models.policy.row import Row
from nemo_rl.models.policy.row_stream import MicroBatches, RowStream
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.recompute import recompute_activations
from nemo_rl.models.sizes import ModelSizes
from nemo_rl.models.weights import frozen_ranks, initial_weights
from nemo_rl.seeds import derive_seed

_CAST_CHUNK_BYTES = 16 << 20


class Trainer:
    """Runs forward passes and updates on one rank, and saves, loads and exports that rank's weights.

    `Policy` calls these methods by name through `PolicyWorker.run`. They contain collectives, so all ranks must make
    the same calls with the same number of micro-batches, some of which may be empty.
    """

    def __init__(self, spec: ModelSpec, slot: Slot, references: dict[str, ReferenceStates]) -> None:
        """Build the model and load its initial weights. All trainers on a rank share the dict `references`."""
        self._spec = spec
        self._slot = slot
        self._references = references
        # This comes first, because a Hub model's files decide whether its head is tied.
        weights = initial_weights(spec.recipe)
        dtype = compute_dtype(spec.precision, slot.device)
        model = skeleton(spec.recipe.config())
        lora = Lora(spec.recipe, model) if spec.recipe.lora.rank else None
        self._lora = lora
        self._model_sizes = ModelSizes.of(model, lora)
        # A few values of the base model are saved with an adapter, to recognise the base when it is loaded.
        self._base_sample = lora.sample(frozen_adapter.merged(weights, model)) if lora else torch.empty(0)
        if spec.recipe.holds_4bit:
            use_four_bit_layers(model, formats_in(weights, model), dtype)
            weights |= codes_and_scales(weights)
        self._frozen_ranks = frozen_ranks(spec.recipe)
        add_frozen_adapter(model, self._frozen_ranks)
        self._shapes = shapes_of(model) | (lora.shapes if lora else {})
        self._dtypes = {
            name: dtype if isinstance(tensor, nn.Parameter) else tensor.dtype
            for name, tensor in named_weights(model).items()
        }
        self._router_biases = RouterBiases(spec, slot, model) if spec.router_bias_update_rate else None

        backend = _build_backend(spec, slot, model, lora)
        self._backend = backend
        self._model = model
        fill_parts(backend.parts, weights | (lora.initial() if lora else {}))
        backend.refresh()

        self._weights_offload = CpuOffload(
            lambda: [*backend.model.parameters(), *(part.tensor for part in backend.parts)]
        )
        self._gradient_buffers = CpuOffload(backend.gradient_buffers, keep_values=False)
        self._export_shards: dict[str, list[Shard]] = defaultdict(list)
        if spec.optimizer:
            self._optimizer = Optimizer(backend, spec.optimizer, dtype, slot, bool(spec.offload.optimizer))

    @torch.no_grad()
    def forward(self, micro_batches: MicroBatches, needs: frozenset[Output], adapted: bool) -> list[Outputs]:
        """Run without gradients, and return each micro-batch's outputs at its trained tokens.

        Only the last pipeline stage has outputs. With `adapted=False`, the trained LoRA adapter is turned off.
        """
        self._weights_offload.reload()
        with nullcontext() if adapted else adapters_off(self._backend.model):
            rows = self._rows(micro_batches, needs)
            results = self._backend.infer(iter(rows), len(rows))
        return [{name: output.cpu() for name, output in outputs.items()} for outputs in results]

    @torch.no_grad()
    def record_reference_states(
        self, micro_batches: MicroBatches, output: Output, divergence: Divergence, adapted: bool
    ) -> None:
        """Store this model's final hidden states, from which another trainer computes the divergence `output`."""
        self._weights_offload.reload()
        recorded = ReferenceStates(divergence)
        self._references[output] = recorded
        # The routes are not followed, but they stay in the batch. They decide which tokens are shared, and so which
        # context-parallel rank has each state, and that must be the same as in the other trainer.
        rows = RowStream(
            self._backend, micro_batches, frozenset(), partial(replace, record_into=recorded, routing=None)
        )
        with nullcontext() if adapted else adapters_off(self._backend.model):
            self._backend.infer(iter(rows), len(rows))

    @torch.no_grad()
    def count_expert_loads(self, micro_batches: MicroBatches, needs: frozenset[Output]) -> ExpertLoads:
        """Run without gradients, and return how many tokens each expert got on all ranks."""
        assert self._router_biases
        self._weights_offload.reload()
        self._router_biases.reset()
        rows = self._rows(micro_batches, needs, self._counted)
        self._backend.infer(iter(rows), len(rows))
        return self._router_biases.total()

    def train(
        self, micro_batches: MicroBatches, loss: Loss, learning_rate: float, skipped_loads: ExpertLoads | None = None
    ) -> Update:
        """Take one optimizer step on the micro-batches, whose column `weight` holds each token's weight in the loss.

        `skipped_loads` has the experts' loads from those of the update's samples that are in no micro-batch.
        """
        biases = self._router_biases
        self._weights_offload.reload()
        self._gradient_buffers.reload()
        if not self._spec.offload.optimizer:
            self._optimizer.cpu_offload.reload()
        scale = self._optimizer.loss_scale
        # In fp16, an overflow repeats the update with a lower loss scale.
        while True:
            try:
                sums = self._accumulate(micro_batches, loss)
                loads = biases.total(skipped_loads) if biases else {}
            except BaseException as error:  # a notebook may go on, and the next update must not include these
                self._optimizer.clear_gradients()
                if not isinstance(error, UserError):
                    error.add_note(NOT_APPLIED)
                raise
            grad_norm = self._optimizer.step(learning_rate)
            if math.isfinite(grad_norm) or not self._optimizer.lower_loss_scale():
                break
        if not math.isfinite(grad_norm):  # no loss scale helped, so the scale was not the cause
            self._optimizer.loss_scale = scale
        elif biases:
            biases.update(self._backend.parts, loads)
        flops = sums.pop("flops", 0.0) * self._spec.layout.sizes.context
        rerouted = sums.pop("rerouted", None)
        return Update(sums.pop("loss", 0.0), sums, grad_norm, flops, rerouted, imbalance(loads) if loads else None)

    def begin_export(self, with_base: bool) -> list[Entry]:
        """Return the tensors of a weight sync: the adapters' first and then, if `with_base`, the model's own."""
        self._index_shards()
        trained = self._lora.shapes if self._lora else {}
        names = [name for name in self._shapes if name in trained or frozen_adapter.is_factor(name)]
        if with_base:
            # With the biases last, weights that the built-in engine joins are next to each other in their bucket.
            base = sorted(self._shapes, key=lambda name: name.endswith(".bias"))
            names = list(dict.fromkeys([*names, *base]))
        return [Entry(name, tuple(self._shapes[name]), self._dtypes.get(name, torch.float32)) for name in names]

    @torch.no_grad()
    def export(self, bucket: Bucket) -> Tensor:
        """Gather a bucket's full tensors into one buffer on every rank.

        One rank writes each value and the others leave 0, so a single all-reduce works for every layout.
        """
        buffer = bucket.allocate(self._slot.device)
        is_split = self._slot.world_size > 1
        if is_split:
            buffer.zero_()
        for name, whole in bucket.views(buffer).items():
            for shard in self._export_shards[name]:
                _cast_into(whole[shard.box], self._weights_offload.readable(shard.tensor))
        if is_split:
            dist.all_reduce(buffer)
        return buffer

    def lend(self, entries: list[Entry]) -> dict[str, Tensor]:
        """Return the weights that the forward pass uses, and a copy only of what it has in another form."""
        own = named_weights(self._model)
        tensors = {}
        for entry in entries:
            if entry.name in own and own[entry.name].dtype == entry.dtype:
                tensors[entry.name] = own[entry.name].detach()
            else:
                bucket = Bucket((entry,))
                tensors |= bucket.views(self.export(bucket))
        return tensors

    def take(self, weights: dict[str, Tensor]) -> None:
        """Copy full tensors that another model exported into this frozen model."""
        self._weights_offload.reload()
        own = (shard for shard in _shards(self._backend.parts) if shard.name in weights)
        fill(own, {name: LazyTensor.of(tensor) for name, tensor in weights.items()})

    def release(self) -> None:
        """Free the device memory that is not needed between calls, so that another model can use it."""
        self._gradient_buffers.offload()
        if self._spec.offload.parameters:
            self._index_shards()
            self._weights_offload.offload()
            if self._spec.optimizer:
                self._optimizer.cpu_offload.offload()
        self.empty_cache()

    def empty_cache(self) -> None:
        """Return the GPU memory that torch has cached to the driver."""
        if self._slot.device.type == "cuda":
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def save(self, folder: Path, with_optimizer: bool, in_background: bool) -> None:
        """Write this rank's shards to a checkpoint folder. Under LoRA, only the adapter is written."""
        parts = [part for part in self._saved_parts() if part.is_first_copy]
        with self._on_device():
            sample = self._on_rank_0({SAMPLE: self._base_sample} if self._lora else {})
            own = (shard for shard in saved_shards(parts) if not self._lora or shard.name in self._lora.shapes)
            contents = {folder / "weights": chain(own, sample)}
            if with_optimizer and self._spec.optimizer:
                counters = self._on_rank_0(self._optimizer.counters())
                contents[folder / "optimizer"] = chain(self._optimizer.shards(), counters)
            self._writing = write_shards(contents, self._slot.rank, in_background)

    def saved(self) -> Checksums | None:
        """Return the checksums of this rank's files from the last save, or None while they are still being written."""
        return self._writing.result() if self._writing.done() else None

    def load(self, folder: Path, with_optimizer: bool, strict: bool) -> list[str]:
        """Load this rank's shards from a checkpoint folder, and return the names of the tensors that it lacks."""
        parts = self._saved_parts()
        if self._lora:
            shapes = self._lora.shapes
            weights = self._lora.open(folder / "weights", self._base_sample, strict=strict)
        else:
            shapes = self._shapes
            weights = self._open_whole_model(folder, strict)
        with self._on_device():
            fill_parts(parts, weights, missing_ok=True)
            self._backend.refresh()
            if with_optimizer and self._spec.optimizer:
                self._optimizer.load(folder / "optimizer", set(weights))
        return [name for name in shapes if name not in weights]

    def _open_whole_model(self, folder: Path, strict: bool) -> Weights:
        """Open the weights of a checkpoint that is not a LoRA adapter.

        Where it was saved without frozen factors, its weights include their change, so our frozen factors become 0.
        """
        saved_ranks = frozen_adapter.saved_ranks(folder)
        if not saved_ranks.items() <= self._frozen_ranks.items():
            raise UserError(
                f"{self._spec.recipe.key}: the run in {folder.parent} began with another adapter than this model has"
            )
        merged_layers = [layer for layer in self._frozen_ranks if layer not in saved_ranks]
        unsaved = [name for layer in merged_layers for name in frozen_adapter.factor_names(layer)]
        zeros = {name: LazyTensor.of(torch.zeros(self._shapes[name])) for name in unsaved}
        shapes = {name: shape for name, shape in self._shapes.items() if name not in zeros}
        return open_shards(folder / "weights", shapes, strict=strict) | zeros

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Keep the weights and the optimizer's state on the device within the block."""
        with (
            self._weights_offload.on_device(),
            self._optimizer.cpu_offload.on_device() if self._spec.optimizer else nullcontext(),
        ):
            yield

    def _rows(
        self, micro_batches: MicroBatches, needs: frozenset[Output], observe: Callable[[Row], Row] = lambda row: row
    ) -> RowStream:
        references: dict[str, ReferenceStates] = {
            name: self._references[name].rewind() for name in self._references if name in needs
        }

        def prepare(row: Row) -> Row:
            return replace(observe(row), references=references)

        return RowStream(self._backend, micro_batches, needs, prepare)

    def _counted(self, row: Row) -> Row:
        """Return a row whose forward pass counts the experts' loads, if the routers' biases are updated."""
        return self._router_biases.counted(row, self._backend.make_row) if self._router_biases else row

    def _accumulate(self, micro_batches: MicroBatches, loss: Loss) -> dict[str, float]:
        """Accumulate the loss's gradient, and return this rank's sum of each term, its FLOPs and `rerouted`."""
        device = self._slot.device
        backend = self._backend
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64, device=device))

        def objective(row: Row, outputs: Outputs) -> Tensor:
            trained = row.batch.trained_only().to(device)
            terms = checked_terms(loss, trained, outputs)
            terms["loss"] = terms["loss"] * trained["weight"]
            for name, term in terms.items():
                values = term.detach()
                if name != "loss":  # the other terms are logged as weighted means
                    values = values * trained["share"].double()
                sums[name] += values.sum(dtype=torch.float64)
            return terms["loss"].sum()

        route_counts: list[Tensor] = []
        if self._router_biases:
            self._router_biases.reset()

        def count(row: Row) -> Row:
            sums["flops"] += training_flops(self._model_sizes, row)
            if isinstance(row.routing, RouteReplay):
                route_counts.append(row.routing.counts)
            return self._counted(row)

        # Ranks that hold the same activations need the same dropout mask, and so the same seed.
        copies = self._spec.layout.sizes.tensor // backend.make_row.multiple
        seed = derive_seed(self._spec.recipe.seed, "dropout", self._optimizer.updates, self._slot.rank // copies)
        with lora_dropout_on(backend.model, device, seed), recompute_activations(bool(self._spec.offload.activations)):
            rows = self._rows(micro_batches, loss.needs, count)
            backend.accumulate(iter(rows), len(rows), objective, self._optimizer.loss_scale)
        if route_counts:  # every stage has layers of its own, and only the last one reports
            counts = torch.stack(route_counts).sum(0)
            if self._slot.world_size > 1:
                dist.all_reduce(counts)
            if counts[1]:
                sums["rerouted"] = counts[0] / counts[1]
        return {name: float(total) for name, total in sums.items()}

    def _index_shards(self) -> None:
        """Index this rank's shards by name for `export`.

        Views can only be made while the weights are on the device, but they stay readable after an offload.
        """
        if not self._weights_offload.is_offloaded:
            self._export_shards.clear()
            for shard in _shards([part for part in self._backend.parts if part.is_first_copy]):
                self._export_shards[shard.name].append(shard)

    def _saved_parts(self) -> list[Part]:
        """Return the parts that a checkpoint covers. A LoRA run leaves out its frozen base."""
        if self._lora and self._spec.optimizer:
            return [part for part in self._backend.parts if part.trained]
        return list(self._backend.parts)

    def _on_rank_0(self, tensors: dict[str, Tensor]) -> list[Shard]:
        """Return the tensors as shards on rank 0, and nothing on other ranks, so that they are saved once."""
        if self._slot.rank != 0:
            return []
        return [shard for name, tensor in tensors.items() for shard in cut(Block.whole(name, tensor.shape), tensor)]


def _cast_into(target: Tensor, source: Tensor) -> None:
    """Copy and cast in chunks. An offloaded source is cast on the GPU, which needs a temporary copy of each chunk."""
    target = torch.atleast_1d(target)
    chunks = 1 + source.nbytes // _CAST_CHUNK_BYTES
    for target_chunk, source_chunk in zip(target.chunk(chunks), source.expand_as(target).chunk(chunks), strict=True):
        target_chunk.copy_(source_chunk, non_blocking=True)


def _shards(parts: Sequence[Part]) -> Iterator[Shard]:
    return (shard for part in parts for shard in part.cut(part.tensor))


def _build_backend(spec: ModelSpec, slot: Slot, model: nn.Module, lora: Lora | None) -> Backend:
    if spec.backend:
        backend = spec.backend(spec=spec, slot=slot, model=model, lora=lora)
        if hasattr(backend, "optimizers") or not hasattr(backend, "updater"):
            raise UserError(
                f"{spec.recipe.section}.backend: {type(backend).__name__} must have an `updater` from `build_updater`, "
                "and no `optimizers`. Only the updater gets the learning rate, and only its state is saved."
            )
        return backend
    if spec.layout.backend == "megatron":
        from nemo_rl.models.policy.megatron.backend import MegatronBackend

        return MegatronBackend(spec, slot, model, lora)

    from nemo_rl.models.policy.dtensor.backend import DTensorBackend

    return DTensorBackend(spec, slot, model, lora)
