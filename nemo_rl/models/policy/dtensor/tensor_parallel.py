"""Tensor parallelism: splitting attention heads, feed-forward units and the vocabulary.

What is split comes from transformers' own plan, and from the model's `Family` where that plan falls short.

Ranks compute on plain tensors. Wherever they hold the same values, each has only a part of the gradient. So an
attention or feed-forward block needs one all-reduce at its end, and the gradient of every replicated parameter is
summed.

torch's `parallelize_module` cannot serve. It unties tied embeddings, and it leaves parameters on different meshes, on
which gradient clipping and foreach AdamW fail. Its column and row styles also cover only linear and embedding modules,
not stacked experts or the LoRA factors that `adapted_linear.py` adds inside a layer's matrix product.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl.models.experts.stacked import ADAPTER_SUFFIX, is_stacked_experts, projection_names
from nemo_rl.models.families import family_of
from nemo_rl.models.families.family import INPUTS, OUTPUTS, Block, Split
from nemo_rl.models.huggingface import decoder_layers, vocabulary_weights
from nemo_rl.models.policy.collectives import all_gather, all_reduce, rank, reduce_scatter, size, span

_STYLES = {"colwise": OUTPUTS, "rowwise": INPUTS}
_LORA_FACTOR = re.compile(r"(?P<layer>.+)\.(frozen_)?lora_(?P<letter>[AB])\.weight")


class _TensorSplit(NamedTuple):
    """A `Split` of one tensor, with its sizes worked out."""

    dim: int
    parts: tuple[int, ...]
    unit: int = 1


@dataclass
class TensorParallelPlan:
    """Which of a model's tensors are split over the tensor-parallel ranks, and which outputs must be summed."""

    splits: dict[str, _TensorSplit] = field(default_factory=dict)  # by tensor name
    blocks: list[str] = field(default_factory=list)  # modules whose output is a partial sum
    biased: list[str] = field(default_factory=list)  # row-parallel layers whose bias every rank would add
    # The number of heads of each key and value projection. With more ranks than heads, a projection is not split.
    key_heads: dict[str, int] = field(default_factory=dict)
    expert_adapters: set[str] = field(default_factory=set)  # the modules that would hold stacked experts' LoRA factors

    @classmethod
    def of(cls, model: Any) -> "TensorParallelPlan | None":
        """Build the plan for a model, or return None if its attention cannot be split by head."""
        plan = cls()
        names = {module: name for name, module in model.named_modules()}
        recurrent = family_of(model.config).recurrent_layer
        for layer in decoder_layers(model):
            for name, block in _find_blocks(model, names[layer]):
                plan._add_block(model.get_submodule(name), name, block)
            attentions = [names[child] for child in layer.children() if "Attention" in type(child).__name__]
            if not (attentions or recurrent) or not set(attentions) <= set(plan.blocks):
                return None
        for name in vocabulary_weights(model):
            plan.splits[name] = _TensorSplit(0, (len(model.get_parameter(name)),))
        return plan

    def spans(self, name: str, group: dist.ProcessGroup) -> tuple[int, list[range]] | None:
        """Return the split dimension of a tensor and this rank's ranges along it, or None if it is replicated."""
        factor = _LORA_FACTOR.fullmatch(name)
        if factor:
            name = f"{factor['layer']}.weight"
        if name not in self.splits or self.key_heads.get(name.rpartition(".")[0], size(group)) < size(group):
            return None
        dim, parts, unit = self.splits[name]
        if factor:
            # LoRA's B is split with a layer's outputs, and its A with the inputs.
            outputs = 1 if factor["layer"] in self.expert_adapters else 0
            if factor["letter"] != ("B" if dim == outputs else "A"):
                return None
        ranges = []
        offset = 0
        for length in parts:
            own = span(length // unit, group)
            ranges.append(range(offset + own.start * unit, offset + own.stop * unit))
            offset += length
        return dim, ranges

    def install(self, model: Any, group: dist.ProcessGroup, sequence_parallel: bool) -> None:
        """Add the hooks that communicate around each split block and the embedding."""
        for block in map(model.get_submodule, self.blocks):
            if sequence_parallel:
                block.register_forward_pre_hook(partial(_gather_inputs, group), with_kwargs=True)
            block.register_forward_hook(partial(_sum_output, group, sequence_parallel))
        # Every rank adds the whole bias before the sum, so leave only its share in each output.
        for layer in map(model.get_submodule, self.biased):
            layer.register_forward_hook(lambda layer, _, output: output - layer.bias * (1 - 1 / size(group)))
        for name, heads in self.key_heads.items():
            if heads < size(group):
                model.get_submodule(name).register_forward_hook(partial(_keep_own_head, group, heads))
        embedding = model.get_input_embeddings()
        own = span(embedding.num_embeddings, group)
        embedding.padding_idx = own.index(embedding.padding_idx) if embedding.padding_idx in own else None
        embedding.forward = partial(_embed, embedding.forward, own, group)

    def _add_block(self, module: Any, name: str, block: Block) -> None:
        self.blocks.append(name)
        for path, parameter in module.named_parameters():
            owner = path.removesuffix(".weight").removesuffix(".bias")
            if owner not in block:
                continue
            dim, parts, unit = block[owner]
            if path.endswith(".bias") and dim == 1:
                self.biased.append(f"{name}.{owner}")
                continue
            sizes = tuple(parts(module)) if parts else (parameter.shape[dim],)
            self.splits[f"{name}.{path}"] = _TensorSplit(dim, sizes, unit)
            if owner in ("k_proj", "v_proj") and hasattr(module, "head_dim"):
                self.key_heads[f"{name}.{owner}"] = len(parameter) // module.head_dim
        if is_stacked_experts(module):
            self._add_expert_adapters(module, name)

    def _add_expert_adapters(self, experts: Any, name: str) -> None:
        """Give each projection's adapter the split of its weight, seen as [experts, outputs, inputs]."""
        for projection, dim in zip(projection_names(experts), (1, 2), strict=True):
            adapter = f"{name}.{projection}{ADAPTER_SUFFIX}"
            self.expert_adapters.add(adapter)
            self.splits[f"{adapter}.weight"] = self.splits[f"{name}.{projection}"]._replace(dim=dim)


def _find_blocks(model: Any, name: str) -> Iterator[tuple[str, Block]]:
    """Yield the outermost modules under `name` that can be split, each with its splits."""
    module = model.get_submodule(name)
    of_the_family = family_of(model.config).blocks.get(type(module).__name__)
    if block := of_the_family or _experts_block(module) or _block_in_transformers_plan(model, name):
        yield name, block
        return
    for child, _ in module.named_children():
        yield from _find_blocks(model, f"{name}.{child}")


def _block_in_transformers_plan(model: Any, name: str) -> Block | None:
    """Return a module's splits if it consists of column-parallel and row-parallel linear layers."""
    module = model.get_submodule(name)
    key = re.sub(r"\.\d+\.", ".*.", name.removeprefix(f"{model.base_model_prefix}."))
    linear = {child: layer for child, layer in module.named_children() if isinstance(layer, nn.Linear)}
    styles = {child: (model.config.base_model_tp_plan or {}).get(f"{key}.{child}") for child in linear}
    linear_parameters = {parameter for layer in linear.values() for parameter in layer.parameters()}
    per_head = (getattr(module, "head_dim", 0),)  # a per-head norm's weight works unsplit on every rank
    others = [p for p in module.parameters() if p not in linear_parameters and p.shape != per_head]
    if others or set(styles.values()) != set(_STYLES):
        return None
    return {child: _STYLES[str(style)] for child, style in styles.items()}


def _experts_block(module: Any) -> Block | None:
    """Return the splits of a module of stacked experts. Each rank holds a share of every expert's units."""
    if not is_stacked_experts(module):
        return None
    outputs, inputs = (2, 1) if module.is_transposed else (1, 2)
    units = module.down_proj.shape[inputs]
    if not module.has_gate:
        first = Split(outputs)
    elif module.is_concatenated:
        first = Split(outputs, lambda _: [units, units])
    else:  # each unit's gate is next to it
        first = Split(outputs, unit=2)
    name, _ = projection_names(module)
    block = {name: first, f"{name}_bias": first._replace(dim=1), "down_proj": Split(inputs)}
    own = [path for path, _ in module.named_parameters() if not _LORA_FACTOR.fullmatch(path)]
    has_others = any(path not in (*block, "down_proj_bias") for path in own)
    return None if has_others else block


def _gather_inputs(group: dist.ProcessGroup, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Under sequence parallelism, give a block all ranks' tokens."""
    gather = partial(all_gather, group=group, dim=-2)
    if is_stacked_experts(block):
        return tuple(map(gather, args)), {name: gather(tensor) for name, tensor in kwargs.items()}
    if args:
        return (gather(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": gather(kwargs["hidden_states"])}


def _keep_own_head(group: dist.ProcessGroup, heads: int, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
    """Keep the one key or value head that this rank's query heads attend to."""
    return output.chunk(heads, dim=-1)[rank(group) * heads // size(group)].contiguous()


def _sum_output(group: dist.ProcessGroup, sequence_parallel: bool, block: nn.Module, args: Any, output: Any) -> Any:
    part = output[0] if isinstance(output, tuple) else output
    total = reduce_scatter(part, group, -2) if sequence_parallel else all_reduce(part, group)
    return (total, *output[1:]) if isinstance(output, tuple) else total


def _embed(forward: Any, own: range, group: dist.ProcessGroup, tokens: Tensor) -> Tensor:
    """Look up the tokens in this rank's share of the vocabulary, and sum the embeddings over the ranks."""
    is_ours = (tokens >= own.start) & (tokens < own.stop)
    return all_reduce(forward((tokens - own.start) * is_ours) * is_ours[..., None], group)
