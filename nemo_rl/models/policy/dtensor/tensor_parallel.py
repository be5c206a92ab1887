"""Splitting attention heads, feed-forward units and the vocabulary over ranks, by transformers' plan for the model.

Ranks compute on plain tensors. Wherever they hold the same values, each has only a part of the gradient. So a block
needs one sum at its end, and every parameter that is not split has its gradient summed.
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
class TensorPlan:
    splits: dict[str, tuple[int, int]] = field(default_factory=dict)  # the dimension, and the matrices side by side
    blocks: list[str] = field(default_factory=list)  # modules whose output is a part of a sum
    biased: list[str] = field(default_factory=list)  # layers whose bias every rank would add

    @classmethod
    def of(cls, model: Any) -> "TensorPlan | None":
        """None if the model's attention cannot be split by head."""
        plan, styles = cls(), model.config.base_model_tp_plan or {}
        layers = decoder_layers(model)
        names = {module: name for name, module in model.named_modules()}
        for block in (module for layer in layers for module in layer.modules()):
            key = re.sub(r"\.\d+\.", ".*.", names[block].removeprefix(f"{model.base_model_prefix}."))
            if _is_plain_mixture(block):
                name = names[block]
                plan.splits |= {f"{name}.experts.gate_up_proj": (1, 2), f"{name}.experts.down_proj": (2, 1)}
                plan.blocks.append(name)
            else:
                plan._add(block, names[block], {child: styles.get(f"{key}.{child}") for child in block._modules})
        attentions = [names[m] for layer in layers for m in layer.children() if "Attention" in type(m).__name__]
        if len(attentions) < len(layers) or not set(attentions) <= set(plan.blocks):
            return None
        plan.splits |= dict.fromkeys(vocabulary_weights(model), (0, 1))
        return plan

    def spans(self, name: str, shape: tuple[int, ...], group: dist.ProcessGroup) -> tuple[int, list[range]] | None:
        """The dimension along which this rank holds only some spans of a tensor, and those."""
        factor = _LORA_FACTOR.fullmatch(name)
        dim, count = self.splits.get(f"{factor['layer']}.weight" if factor else name, (None, 1))
        if dim is None or (factor and factor["letter"] != "BA"[dim]):
            return None
        length = shape[dim] // count
        own = span(length, group)
        return dim, [range(own.start + index * length, own.stop + index * length) for index in range(count)]

    def install(self, model: Any, group: dist.ProcessGroup, splits_sequence: bool) -> None:
        for block in map(model.get_submodule, self.blocks):
            if splits_sequence:
                block.register_forward_pre_hook(partial(_gather_input, group), with_kwargs=True)
            block.register_forward_hook(partial(_sum_output, group, splits_sequence))
        for layer in map(model.get_submodule, self.biased):
            layer.register_forward_hook(lambda layer, _, output: output - layer.bias * (1 - 1 / size(group)))
        embedding = model.get_input_embeddings()
        own = span(embedding.num_embeddings, group)
        embedding.padding_idx = own.index(embedding.padding_idx) if embedding.padding_idx in own else None
        embedding.forward = partial(_embed, embedding.forward, own, group)

    def _add(self, block: nn.Module, name: str, styles: dict[str, str | None]) -> None:
        linear = {child: layer for child, layer in block.named_children() if isinstance(layer, nn.Linear)}
        within = {parameter for layer in linear.values() for parameter in layer.parameters()}
        per_head = (getattr(block, "head_dim", 0),)  # the one kind of other parameter that every rank can use whole
        others = [p for p in block.parameters() if p not in within and p.shape != per_head]
        if others or {styles[child] for child in linear} != set(_DIMS):
            return
        self.blocks.append(name)
        for child, layer in linear.items():
            self.splits[f"{name}.{child}.weight"] = _DIMS[str(styles[child])], 1
            if layer.bias is not None and styles[child] == "colwise":
                self.splits[f"{name}.{child}.bias"] = 0, 1
            elif layer.bias is not None:
                self.biased.append(f"{name}.{child}")


def _is_plain_mixture(block: nn.Module) -> bool:
    """Whether it is a router and stacked gated experts, and nothing else."""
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


def _sum_output(group: dist.ProcessGroup, splits_sequence: bool, block: nn.Module, args: Any, output: Any) -> Any:
    part = output[0] if isinstance(output, tuple) else output
    total = reduce_scatter(part, group, -2) if splits_sequence else all_reduce(part, group)
    return (total, *output[1:]) if isinstance(output, tuple) else total


def _embed(forward: Any, own: range, group: dist.ProcessGroup, tokens: Tensor) -> Tensor:
    is_ours = (tokens >= own.start) & (tokens < own.stop)
    return all_reduce(forward((tokens - own.start) * is_ours) * is_ours[..., None], group)
