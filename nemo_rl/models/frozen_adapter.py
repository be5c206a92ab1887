"""The adapter that a model comes with, when its name is that of a peft adapter or of a checkpoint with LoRA.

Merging it would round most of it away in bf16. So it stays beside the weights, untrained, as each adapted layer's
`LAYER.frozen_lora_A.weight` and `LAYER.frozen_lora_B.weight`, whose product is the change to the layer's matrix.
Several adapters, one on top of another, are one of a higher rank. Only an export merges it.
"""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from nemo_rl.checkpoint.shards import Box, LazyTensor, Weights
from nemo_rl.models.adapted_linear import matrix_of

Ranks = dict[str, int]  # by the name of the layer

_RANKS_FILE = "frozen_adapter.json"


def factor_names(layer: str) -> tuple[str, str]:
    return f"{layer}.frozen_lora_A.weight", f"{layer}.frozen_lora_B.weight"


def is_factor(name: str) -> bool:
    return ".frozen_lora_" in name


def factor_shapes(model: Any, ranks: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of both factors of each layer, given the layers' ranks."""
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, rank in ranks.items():
        outputs, inputs = matrix_of(model.get_submodule(layer)).shape
        a, b = factor_names(layer)
        shapes[a] = (rank, inputs)
        shapes[b] = (outputs, rank)
    return shapes


def extended(weights: Weights, layer: str, a: LazyTensor, b: LazyTensor) -> Weights:
    """Return a layer's two factors once the product `b @ a` has been added to any that it has in `weights`."""
    name_a, name_b = factor_names(layer)
    if name_a not in weights:
        return {name_a: a, name_b: b}
    return {name_a: _side_by_side(weights[name_a], a, 0), name_b: _side_by_side(weights[name_b], b, 1)}


def _side_by_side(first: LazyTensor, second: LazyTensor, dim: int) -> LazyTensor:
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
    """Return the weights of the plain model that computes the same. Those that change are in fp32."""
    plain = {}
    for name, weight in weights.items():
        layer = name.removesuffix(".weight")
        a, b = factor_names(layer)
        if a in weights:
            is_transposed = isinstance(model.get_submodule(layer), Conv1D)
            plain[name] = LazyTensor(weight.shape, partial(_read_merged, weight, weights[a], weights[b], is_transposed))
        elif not is_factor(name):
            plain[name] = weight
    return plain


def _read_merged(weight: LazyTensor, a: LazyTensor, b: LazyTensor, is_transposed: bool, box: Box) -> Tensor:
    outputs, inputs = reversed(box) if is_transposed else box
    rank = slice(0, a.shape[0])
    change = b.read((outputs, rank)).float() @ a.read((rank, inputs)).float()
    return weight.read(box) + (change.T if is_transposed else change)


def save_ranks(ranks: Ranks, folder: Path) -> None:
    """Note in a role's folder of a checkpoint that its weights include these factors."""
    (folder / _RANKS_FILE).write_text(json.dumps(ranks), encoding="utf-8")


def saved_ranks(folder: Path) -> Ranks:
    path = folder / _RANKS_FILE
    return json.loads(path.read_bytes()) if path.exists() else {}
