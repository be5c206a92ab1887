"""The frozen adapter: the LoRA factors of a model that is loaded from a peft adapter or from a LoRA checkpoint.

Merging them into bf16 weights would round most of their effect away. So they stay beside the weights, untrained, as
`LAYER.frozen_lora_A.weight` and `LAYER.frozen_lora_B.weight`. The product `B @ A` is the change to the layer's matrix.
Several adapters on top of one another are concatenated into one of a higher rank. Only an export merges the factors.
"""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from nemo_rl.checkpoint.shards import Box, LazyTensor, Weights
from nemo_rl.models.adapted_layers import BaseWeight

Ranks = dict[str, int]  # by the name of the layer

_RANKS_FILE = "frozen_adapter.json"


def factor_names(layer: str) -> tuple[str, str]:
    """Return the names of a layer's frozen factors, A and B."""
    return f"{layer}.frozen_lora_A.weight", f"{layer}.frozen_lora_B.weight"


def is_factor(name: str) -> bool:
    return ".frozen_lora_" in name


def factor_shapes(model: Any, ranks: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of both factors of each layer, given the layers' ranks."""
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, rank in ranks.items():
        shapes.update(zip(factor_names(layer), BaseWeight.of(model, layer).factor_shapes(rank), strict=True))
    return shapes


def extended(weights: Weights, layer: str, a: LazyTensor, b: LazyTensor) -> Weights:
    """Return a layer's two frozen factors, with `a` and `b` appended to any that it already has in `weights`."""
    name_a, name_b = factor_names(layer)
    if name_a not in weights:
        return {name_a: a, name_b: b}
    return {name_a: _concatenated(weights[name_a], a, dim=-2), name_b: _concatenated(weights[name_b], b, dim=-1)}


def _concatenated(first: LazyTensor, second: LazyTensor, dim: int) -> LazyTensor:
    """Concatenate two lazy tensors along `dim`, in fp32."""
    shape = list(first.shape)
    shape[dim] += second.shape[dim]
    first_box = tuple(slice(0, length) for length in first.shape)
    second_box = list(first_box)
    second_box[dim] = slice(first.shape[dim], shape[dim])
    pieces = [(first_box, _in_fp32(first)), (tuple(second_box), _in_fp32(second))]
    return LazyTensor.joined(shape, pieces)


def _in_fp32(tensor: LazyTensor) -> LazyTensor:
    return LazyTensor(tensor.shape, lambda box: tensor.read(box).float())


def merged(weights: Weights, model: Any) -> Weights:
    """Return the weights with the frozen adapter merged in. Those that it changes are in fp32."""
    plain = {name: weight for name, weight in weights.items() if not is_factor(name)}
    for layer in layers_in(weights):
        base = BaseWeight.of(model, layer)
        if base.name in plain:
            name_a, name_b = factor_names(layer)
            plain[base.name] = plus_product(plain[base.name], weights[name_a], weights[name_b], base.is_transposed)
    return plain


def layers_in(weights: Weights) -> list[str]:
    """Return the layers that have frozen factors among these weights."""
    suffix, _ = factor_names("")
    return [name.removesuffix(suffix) for name in weights if name.endswith(suffix)]


def plus_product(weight: LazyTensor, a: LazyTensor, b: LazyTensor, is_transposed: bool = False) -> LazyTensor:
    """Return `weight + b @ a` in fp32, for one matrix or for a stack of them."""
    return LazyTensor(weight.shape, partial(_read_merged, weight, a, b, is_transposed))


def _read_merged(weight: LazyTensor, a: LazyTensor, b: LazyTensor, is_transposed: bool, box: Box) -> Tensor:
    *experts, rows, columns = box
    outputs, inputs = (columns, rows) if is_transposed else (rows, columns)
    rank = slice(0, a.shape[-2])
    change = b.read((*experts, outputs, rank)).float() @ a.read((*experts, rank, inputs)).float()
    return weight.read(box) + (change.mT if is_transposed else change)


def save_ranks(ranks: Ranks, folder: Path) -> None:
    """Record, in a role's folder of a checkpoint, that its weights include frozen factors of these ranks."""
    (folder / _RANKS_FILE).write_text(json.dumps(ranks), encoding="utf-8")


def saved_ranks(folder: Path) -> Ranks:
    """Return the ranks that `save_ranks` recorded, which are none for a model without a frozen adapter."""
    path = folder / _RANKS_FILE
    return json.loads(path.read_bytes()) if path.exists() else {}
