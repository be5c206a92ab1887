"""A transformers model over FSDP2, with tensor, context and pipeline parallelism."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.checkpoint.shards import Block, Shard, cut
from nemo_rl.config.parallel import DTensorConfig
from nemo_rl.distributed.slot import Slot
from nemo_rl.models.adapted_linear import add_trained_adapter
from nemo_rl.models.attention.hook import use_our_attention
from nemo_rl.models.huggingface import LogitTransform, decoder_layers, is_classifier, named_weights
from nemo_rl.models.lora import Lora, rows_of
from nemo_rl.models.policy.adapters import Rows
from nemo_rl.models.policy.collectives import Group, rank, size, span
from nemo_rl.models.policy.cpu_offload import local
from nemo_rl.models.policy.dtensor.kernels import compile_layers, use_liger
from nemo_rl.models.policy.dtensor.masters import Masters
from nemo_rl.models.policy.dtensor.mesh import Mesh
from nemo_rl.models.policy.dtensor.pipeline import Pipeline
from nemo_rl.models.policy.dtensor.stage import Stage
from nemo_rl.models.policy.dtensor.tensor_parallel import TensorPlan
from nemo_rl.models.policy.head import Head
from nemo_rl.models.policy.interface import ModelSpec, Objective, Outputs, Part
from nemo_rl.models.policy.row import Row, RowMaker
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.vision import Vision


class DTensorBackend:
    def __init__(self, spec: ModelSpec, slot: Slot, model: Any, lora: Lora | None) -> None:
        layout = spec.layout
        assert isinstance(layout, DTensorConfig)
        self._mesh = mesh = Mesh.of(layout, slot)
        dtype, text = compute_dtype(spec.precision, slot.device), model.config.get_text_config()
        self.make_row = RowMaker.of(layout, spec.recipe, slot.device, mesh.context)
        plan = TensorPlan.of(model) if size(mesh.tensor) > 1 else None
        tokens = span(model.get_input_embeddings().num_embeddings, mesh.tensor)

        names = _adapt(model, lora, tokens.start) if lora else {t: name for name, t in named_weights(model).items()}
        for parameter in model.parameters():
            parameter.requires_grad_(spec.trains(names[parameter], lora.shapes if lora else None))
        blocks = {tensor: _blocks(name, tensor, plan, mesh.tensor) for tensor, name in names.items()}
        by_path = {path: blocks[tensor] for path, tensor in model.state_dict(keep_vars=True).items()}
        self._tied = {names[t] for t in model.get_input_embeddings().parameters() if t in _head_parameters(model)}

        _choose_code(model, spec, self.make_row.packed)
        splits_sequence = self.make_row.multiple > 1
        if plan and mesh.tensor:
            plan.install(model, mesh.tensor, splits_sequence)
        own = None if is_classifier(model.config) else tokens
        head = Head(LogitTransform.of(model.config), spec.temperature, own, mesh.tensor, mesh.context)
        layers = layout.stages(text.num_hidden_layers)[rank(mesh.pipeline)] if size(mesh.pipeline) > 1 else None
        processor = spec.recipe.processor()
        vision = Vision(model, processor, recompute=spec.gradient_checkpointing) if processor else None
        self.model = stage = Stage(model, head, layers, mesh.tensor if splits_sequence else None, vision)
        shape_of = lambda parameter: [span.stop for span in blocks[parameter][-1].local]  # noqa: E731
        self._masters = Masters(stage, shape_of, dtype, slot.device, mesh.fsdp, layout)
        self._pipeline = Pipeline(stage, mesh.pipeline, dtype, slot.device)
        self._describe({tensor: by_path[path] for path, tensor in self._masters.tensors.items()})
        self.optimizers: list[torch.optim.Optimizer] = []
        if adam := spec.optimizer:
            group = {"params": [part.tensor for part in self.parts if part.trained]}
            settings: dict[str, Any] = {"betas": adam.betas, "eps": adam.eps, "weight_decay": adam.weight_decay}
            self.optimizers.append(torch.optim.AdamW([group], fused=True, **settings))

    def infer(self, rows: Iterator[Row], count: int) -> list[Outputs]:
        results = self._pipeline.infer(rows)
        self._reshard()
        return results

    def accumulate(self, rows: Iterator[Row], count: int, objective: Objective, scale: float) -> None:
        self._pipeline.accumulate(rows, lambda row, outputs: objective(row, outputs) * scale)
        self._reshard()
        _sum_gradients(self._unsplit, self._mesh.tensor)
        _sum_gradients(self._at_both_ends, self._mesh.ends)

    def step(self) -> None:
        self.optimizers[0].step()
        self.refresh()

    def refresh(self) -> None:
        self._masters.refresh()

    def gradient_buffers(self) -> list[Tensor]:
        return []

    def _reshard(self) -> None:
        """Whole weights that outlived a forward pass would be stale after an update or a load."""
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _describe(self, blocks: dict[Tensor, list[Block]]) -> None:
        mesh, stage = self._mesh, self.model
        place = list(mesh.fsdp.get_coordinate() or []) if mesh.fsdp else []
        self.parts: list[Part] = []
        self._unsplit: list[Tensor] = []
        self._at_both_ends: list[Tensor] = []
        for tensor, own in blocks.items():
            is_split = size(mesh.tensor) > 1 and not own[0].is_whole
            is_tied = own[0].name in self._tied and size(mesh.pipeline) > 1
            copies = place[:-1] if isinstance(tensor, DTensor) else place
            is_copy = any(copies) or (rank(mesh.tensor) > 0 and not is_split) or (is_tied and not stage.is_first)
            self.parts.append(Part(tensor, partial(_cut, own), tensor.requires_grad, not is_copy))
            self._unsplit += [tensor] * (tensor.requires_grad and not is_split)
            self._at_both_ends += [tensor] * (tensor.requires_grad and is_tied)


def _choose_code(model: Any, spec: ModelSpec, packed: bool) -> None:
    assert isinstance(spec.layout, DTensorConfig)
    if packed:
        use_our_attention(model)
    elif spec.recipe.attention:
        model.set_attn_implementation(spec.recipe.attention)
    if spec.layout.liger:
        use_liger(model)
    if spec.layout.compile:
        compile_layers(model)
    if spec.gradient_checkpointing:  # transformers' own switch works only with dropout on
        for layer in decoder_layers(model):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def _adapt(model: Any, lora: Lora, first_token: int) -> dict[Tensor, str]:
    """Add the trained adapter, and return every tensor's name in a checkpoint."""
    for layer in lora.targets:
        add_trained_adapter(model.get_submodule(layer), lora.options.rank, lora.scaling, lora.options.dropout)
    names = {tensor: name for name, tensor in named_weights(model).items()}
    ends = list(filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])) if lora.tokens else []
    rows = {layer.weight: Rows(lora.tokens, first_token, layer.weight) for layer in ends}  # one if they are tied
    names |= {each.change: rows_of(names[weight]) for weight, each in rows.items()}
    for layer in ends:
        rows[layer.weight].attach(layer)
    return names


def _head_parameters(model: Any) -> set[nn.Parameter]:
    return set((model.get_output_embeddings() or nn.Identity()).parameters())


def _blocks(name: str, tensor: Tensor, plan: TensorPlan | None, group: Group) -> list[Block]:
    split = plan.spans(name, tuple(tensor.shape), group) if plan and group else None
    return Block.along(name, tensor.shape, *split) if split else Block.whole(name, tensor.shape)


def _cut(blocks: list[Block], tensor: Tensor) -> list[Shard]:
    start = tensor.__create_chunk_list__()[0].offsets if isinstance(tensor, DTensor) else None
    return cut(blocks, local(tensor), start)


def _sum_gradients(tensors: list[Tensor], group: Group) -> None:
    for tensor in tensors if size(group) > 1 else ():
        if tensor.grad is not None:
            dist.all_reduce(local(tensor.grad), group=group)
