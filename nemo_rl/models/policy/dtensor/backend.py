"""A transformers model over FSDP2, with tensor, context, pipeline and expert parallelism."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.checkpoint.shards import Block, Shard, cut
from nemo_rl.config.parallel import DTensorConfig
from nemo_rl.distributed.slot import Slot
from nemo_rl.models.adapted_layers import add_trained_adapter
from nemo_rl.models.experts.routing import use_routing
from nemo_rl.models.experts.stacked import output_norms, stacked_experts, use_grouped_experts
from nemo_rl.models.fused.layers import join_weights, use_fused_layers
from nemo_rl.models.huggingface import LogitTransform, decoder_layers, is_classifier, named_weights
from nemo_rl.models.lora import Lora, rows_of
from nemo_rl.models.mixing.hook import use_token_mixer
from nemo_rl.models.policy.adapters import TokenRowDeltas
from nemo_rl.models.policy.collectives import Group, rank, size, span
from nemo_rl.models.policy.cpu_offload import local
from nemo_rl.models.policy.dtensor.expert_parallel import dispatch
from nemo_rl.models.policy.dtensor.liger import use_liger
from nemo_rl.models.policy.dtensor.masters import MasterWeights
from nemo_rl.models.policy.dtensor.mesh import Mesh
from nemo_rl.models.policy.dtensor.pipeline import Pipeline
from nemo_rl.models.policy.dtensor.stage import PipelineStage
from nemo_rl.models.policy.dtensor.tensor_parallel import TensorParallelPlan
from nemo_rl.models.policy.head import Head
from nemo_rl.models.policy.interface import ModelSpec, Objective, Outputs, Part
from nemo_rl.models.policy.row import Row, RowMaker
from nemo_rl.models.policy.update_rules.choice import build_updater, hidden_matrices, splits_masters
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.vision import Vision


class DTensorBackend:
    """The default training backend: one rank's part of a transformers model, sharded with FSDP2.

    It implements `Backend`. The constructor allocates the weights without setting them, and `Trainer` then loads them.

    Args:
        spec: The model's settings. `spec.layout` must be a `DTensorConfig`.
        slot: This worker's rank and device.
        model: The transformers model, without weights. It is changed in place.
        lora: The adapter to train, or None to train the model itself.

    Example:
        class LoggingBackend(DTensorBackend):
            def step(self) -> None:
                print("optimizer step")
                super().step()
    """

    def __init__(self, spec: ModelSpec, slot: Slot, model: Any, lora: Lora | None) -> None:
        layout = spec.layout
        assert isinstance(layout, DTensorConfig)
        self._mesh = mesh = Mesh.of(layout, slot)
        dtype = compute_dtype(spec.precision, slot.device)
        text = model.config.get_text_config()
        self.make_row = RowMaker.of(layout, spec.recipe, slot.device, mesh.context, mesh.tensor)
        plan = TensorParallelPlan.of(model) if size(mesh.tensor) > 1 else None
        tokens = span(model.get_input_embeddings().num_embeddings, mesh.tensor)

        # Record where this rank's tensors lie in the checkpoint's, while they still have their full shapes.
        matrices = hidden_matrices(spec, model, lora)
        if lora:
            names = _add_adapter(model, lora, tokens.start)
        else:
            names = {tensor: name for name, tensor in named_weights(model).items()}
        for parameter in model.parameters():
            parameter.requires_grad_(spec.trains(names[parameter], lora.shapes if lora else None))
        blocks = {tensor: _blocks(name, tensor, plan, mesh.tensor) for tensor, name in names.items()}
        self._split_by_tensor_ranks = {own[0].name for own in blocks.values() if not own[0].is_whole}
        for experts in stacked_experts(model).values():
            unsplit = {tensor for norm in output_norms(experts) for tensor in norm.parameters()}
            for tensor in (each for each in experts.parameters() if each not in unsplit):
                blocks[tensor] = _of_own_experts(blocks[tensor], span(len(tensor), mesh.expert))
        by_path = {path: blocks[tensor] for path, tensor in model.state_dict(keep_vars=True).items()}
        self._tied = {names[t] for t in model.get_input_embeddings().parameters() if t in _head_parameters(model)}

        # Turn the model into this rank's pipeline stage.
        use_grouped_experts(model, partial(dispatch, mesh.expert) if mesh.expert else None, size(mesh.tensor))
        use_routing(model)
        _install_kernels(model, spec, self.make_row.packed)
        sequence_parallel = self.make_row.multiple > 1
        if plan and mesh.tensor:
            plan.install(model, mesh.tensor, sequence_parallel)
        head_tokens = None if is_classifier(model.config) else tokens
        head = Head(
            LogitTransform.of(model.config),
            spec.temperature,
            head_tokens,
            mesh.tensor,
            mesh.context,
            spec.gradient_checkpointing,
        )
        layers = layout.stages(text.num_hidden_layers)[rank(mesh.pipeline)] if size(mesh.pipeline) > 1 else None
        processor = spec.recipe.processor()
        vision = Vision(model, processor, recompute=spec.gradient_checkpointing) if processor else None
        self.model = stage = PipelineStage(model, head, layers, mesh.tensor if sequence_parallel else None, vision)

        def local_shape(parameter: Tensor) -> list[int]:
            return [extent.stop for extent in blocks[parameter][-1].local]

        # Allocate and shard the weights.
        split_masters = splits_masters(spec, dtype)
        self._masters = MasterWeights(stage, local_shape, dtype, slot.device, mesh, layout, split_masters)
        if not mesh.fsdp:  # which gathers each weight into a buffer of its own
            join_weights(model)
        self._pipeline = Pipeline(stage, mesh.pipeline, dtype, slot.device)
        self._list_parts({tensor: by_path[path] for path, tensor in self._masters.tensors.items()})
        self.updater = build_updater(spec, slot, self.parts, matrices)

    def infer(self, rows: Iterator[Row], count: int) -> list[Outputs]:
        """Run the forward pass, and return each row's outputs on the last pipeline stage."""
        results = self._pipeline.infer(rows)
        self._reshard()
        return results

    def accumulate(self, rows: Iterator[Row], count: int, objective: Objective, scale: float) -> None:
        """Run both passes over the rows, and leave `scale` times the objective's gradient in the trained parts."""
        self._pipeline.accumulate(rows, lambda row, outputs: objective(row, outputs) * scale)
        self._reshard()
        _sum_gradients(self._replicated, self._mesh.tensor)
        _sum_gradients(self._tied_across_stages, self._mesh.ends)

    def hidden_states(self, row: Row) -> Tensor:
        """Run the layers on a prefix, and return their output."""
        return self.model(row)

    def step(self) -> None:
        """Apply the gradients."""
        self.updater.apply()
        self.refresh()

    def refresh(self) -> None:
        """Copy the fp32 master weights into the weights that the forward pass uses."""
        self._masters.refresh()

    def gradient_buffers(self) -> list[Tensor]:
        """Return no buffers, because this backend frees its gradients after each update."""
        return []

    def _reshard(self) -> None:
        """Free any gathered weights, which would be stale after an update or a load."""
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _list_parts(self, blocks: dict[Tensor, list[Block]]) -> None:
        """Fill `parts`, and note which gradients must be summed over ranks because FSDP does not sum them."""
        mesh = self._mesh
        coordinate = list(mesh.fsdp.get_coordinate() or []) if mesh.fsdp else []
        self.parts: list[Part] = []
        self._replicated: list[Part] = []  # on every tensor-parallel rank
        self._tied_across_stages: list[Part] = []  # on the first and the last pipeline stage
        for tensor, own in blocks.items():
            is_split = own[0].name in self._split_by_tensor_ranks
            is_tied = own[0].name in self._tied and size(mesh.pipeline) > 1
            # A DTensor is sharded along the mesh's last dimension, and replicated along the others.
            replica_coordinate = coordinate
            if isinstance(tensor, DTensor):
                replica_coordinate = list(tensor.device_mesh.get_coordinate() or [])[:-1]
            is_copy = (
                any(replica_coordinate)
                or (rank(mesh.tensor) > 0 and not is_split)
                or (is_tied and not self.model.is_first)
            )
            split = self._masters.splits.get(tensor)
            part = Part(
                tensor, partial(_cut, own), trained=tensor.requires_grad, is_first_copy=not is_copy, split=split
            )
            self.parts.append(part)
            if tensor.requires_grad and not is_split:
                self._replicated.append(part)
            if tensor.requires_grad and is_tied:
                self._tied_across_stages.append(part)


def _install_kernels(model: Any, spec: ModelSpec, packed: bool) -> None:
    """Choose the model's attention, fused kernels and gradient checkpointing."""
    assert isinstance(spec.layout, DTensorConfig)
    if packed:
        use_token_mixer(model)
    elif spec.recipe.attention:
        model.set_attn_implementation(spec.recipe.attention)
    use_fused_layers(model, compiled=bool(spec.layout.compile), with_attention=packed)
    if spec.layout.liger:
        use_liger(model)
    if spec.gradient_checkpointing:  # transformers' own switch needs train mode, which turns dropout on
        for layer in decoder_layers(model):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def _add_adapter(model: Any, lora: Lora, first_token: int) -> dict[Tensor, str]:
    """Add the trained adapter, and return every tensor's name in a checkpoint."""
    for layer in lora.targets:
        add_trained_adapter(model, layer, lora.options.rank, lora.scaling, lora.options.dropout)
    names = {tensor: name for name, tensor in named_weights(model).items()}
    embeddings = []
    if lora.tokens:
        embeddings = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer]
    # Keyed by weight, so that tied embeddings share one delta.
    rows = {layer.weight: TokenRowDeltas(lora.tokens, first_token, layer.weight) for layer in embeddings}
    names |= {each.change: rows_of(names[weight]) for weight, each in rows.items()}
    for layer in embeddings:
        rows[layer.weight].attach(layer)
    return names


def _head_parameters(model: Any) -> set[nn.Parameter]:
    return set((model.get_output_embeddings() or nn.Identity()).parameters())


def _blocks(name: str, tensor: Tensor, plan: TensorParallelPlan | None, group: Group) -> list[Block]:
    """Return the blocks of a full tensor that this tensor-parallel rank holds."""
    split = plan.spans(name, group) if plan and group else None
    return Block.along(name, tensor.shape, *split) if split else Block.whole(name, tensor.shape)


def _of_own_experts(blocks: list[Block], own: range) -> list[Block]:
    """Limit the blocks of a tensor of stacked experts to the experts that this rank holds."""
    return [
        block._replace(box=(slice(own.start, own.stop), *block.box[1:]), local=(slice(0, len(own)), *block.local[1:]))
        for block in blocks
    ]


def _cut(blocks: list[Block], tensor: Tensor) -> list[Shard]:
    """Return the checkpoint shards that this rank's FSDP shard of a tensor contains."""
    start = tensor.__create_chunk_list__()[0].offsets if isinstance(tensor, DTensor) else None
    return cut(blocks, local(tensor), start)


def _sum_gradients(parts: list[Part], group: Group) -> None:
    if size(group) == 1:
        return
    for part in parts:
        if part.master.grad is not None:
            dist.all_reduce(local(part.master.grad), group=group)
