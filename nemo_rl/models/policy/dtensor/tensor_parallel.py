"""Tensor parallelism: splitting attention heads, feed-forward units and the vocabulary by transformers' own plan.

Ranks compute on plain tensors. Wherever they hold the same values, each has only a part of the gradient. So an
attention or feed-forward block needs one all-reduce at its end, and the gradient of every replicated parameter is
summed.

torch's `parallelize_module` cannot serve. It unties tied embeddings, and it leaves parameters on different meshes, on
which gradient clipping and foreach AdamW fail. Its column and row styles also cover only linear and embedding modules,
not stacked experts or the LoRA factors that `adapted_linear.py` adds inside a layer's matrix product.
"""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl.models.huggingface import decoder_layers, vocabulary_weights
from nemo_rl.models.policy.collectives import all_gather, all_reduce, reduce_scatter, size, span

_DIMS = {"colwise": 0, "rowwise": 1}
_LORA_FACTOR = re.compile(r"(?P<layer>.+)\.(frozen_)?lora_(?P<letter>[AB])\.weight")


@dataclass
class TensorParallelPlan:
    """Which of a model's tensors are split over the tensor-parallel ranks, and which outputs must be summed."""

    # By tensor name: the dimension to split, and how many matrices are concatenated along it.
    splits: dict[str, tuple[int, int]] = field(default_factory=dict)
    blocks: list[str] = field(default_factory=list)  # modules whose output is a partial sum
    biased: list[str] = field(default_factory=list)  # row-parallel layers whose bias every rank would add

    @classmethod
    def of(cls, model: Any) -> "TensorParallelPlan | None":
        """Build the plan for a model, or return None if its attention cannot be split by head."""
        plan = cls()
        styles = model.config.base_model_tp_plan or {}
        layers = decoder_layers(model)
        names = {module: name for name, module in model.named_modules()}
        for block in (module for layer in layers for module in layer.modules()):
            key = re.sub(r"\.\d+\.", ".*.", names[block].removeprefix(f"{model.base_model_prefix}."))
            if _is_plain_moe(block):
                name = names[block]
                plan.splits |= {f"{name}.experts.gate_up_proj": (1, 2), f"{name}.experts.down_proj": (2, 1)}
                plan.blocks.append(name)
            else:
                plan._add_block(block, names[block], {child: styles.get(f"{key}.{child}") for child in block._modules})
        attentions = [names[m] for layer in layers for m in layer.children() if "Attention" in type(m).__name__]
        if len(attentions) < len(layers) or not set(attentions) <= set(plan.blocks):
            return None
        plan.splits |= dict.fromkeys(vocabulary_weights(model), (0, 1))
        return plan

    def spans(self, name: str, shape: tuple[int, ...], group: dist.ProcessGroup) -> tuple[int, list[range]] | None:
        """Return the split dimension of a tensor and this rank's ranges along it, or None if it is replicated."""
        factor = _LORA_FACTOR.fullmatch(name)
        dim, count = self.splits.get(f"{factor['layer']}.weight" if factor else name, (None, 1))
        # LoRA's B is split with a layer's outputs (dimension 0), and its A with the inputs (dimension 1).
        if dim is None or (factor and factor["letter"] != "BA"[dim]):
            return None
        length = shape[dim] // count
        own = span(length, group)
        return dim, [range(own.start + index * length, own.stop + index * length) for index in range(count)]

    def install(self, model: Any, group: dist.ProcessGroup, sequence_parallel: bool) -> None:
        """Add the hooks that communicate around each split block and the embedding."""
        for block in map(model.get_submodule, self.blocks):
            if sequence_parallel:
                block.register_forward_pre_hook(partial(_gather_input, group), with_kwargs=True)
            block.register_forward_hook(partial(_sum_output, group, sequence_parallel))
        # Every rank adds the whole bias before the sum, so leave only its share in each output.
        for layer in map(model.get_submodule, self.biased):
            layer.register_forward_hook(lambda layer, _, output: output - layer.bias * (1 - 1 / size(group)))
        embedding = model.get_input_embeddings()
        own = span(embedding.num_embeddings, group)
        embedding.padding_idx = own.index(embedding.padding_idx) if embedding.padding_idx in own else None
        embedding.forward = partial(_embed, embedding.forward, own, group)

    def _add_block(self, block: nn.Module, name: str, styles: dict[str, str | None]) -> None:
        """Add the module to the plan if it consists of column-parallel and row-parallel linear layers."""
        linear = {child: layer for child, layer in block.named_children() if isinstance(layer, nn.Linear)}
        linear_parameters = {parameter for layer in linear.values() for parameter in layer.parameters()}
        per_head = (getattr(block, "head_dim", 0),)  # a per-head norm's weight works unsplit on every rank
        others = [p for p in block.parameters() if p not in linear_parameters and p.shape != per_head]
        if others or {styles[child] for child in linear} != set(_DIMS):
            return
        self.blocks.append(name)
        for child, layer in linear.items():
            self.splits[f"{name}.{child}.weight"] = _DIMS[str(styles[child])], 1
            if layer.bias is not None and styles[child] == "colwise":
                self.splits[f"{name}.{child}.bias"] = 0, 1
            elif layer.bias is not None:
                self.biased.append(f"{name}.{child}")


def _is_plain_moe(block: nn.Module) -> bool:
    """Return whether a module consists of a router and stacked gated experts, and nothing else."""
    shapes = {name: parameter.shape for name, parameter in block.named_parameters()}
    if shapes.keys() != {"gate.weight", "experts.gate_up_proj", "experts.down_proj"}:
        return False
    experts, hidden, units = shapes["experts.down_proj"]
    is_concatenated = getattr(block.experts, "is_concatenated", True)
    return is_concatenated and shapes["experts.gate_up_proj"] == (experts, 2 * units, hidden)


def _gather_input(group: dist.ProcessGroup, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if args:
        return (all_gather(args[0], group, -2), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": all_gather(kwargs["hidden_states"], group, -2)}


def _sum_output(group: dist.ProcessGroup, sequence_parallel: bool, block: nn.Module, args: Any, output: Any) -> Any:
    part = output[0] if isinstance(output, tuple) else output
    total = reduce_scatter(part, group, -2) if sequence_parallel else all_reduce(part, group)
    return (total, *output[1:]) if isinstance(output, tuple) else total


def _embed(forward: Any, own: range, group: dist.ProcessGroup, tokens: Tensor) -> Tensor:
    """Look up the tokens in this rank's share of the vocabulary, and sum the embeddings over the ranks."""
    is_ours = (tokens >= own.start) & (tokens < own.stop)
    return all_reduce(forward((tokens - own.start) * is_ours) * is_ours[..., None], group)
