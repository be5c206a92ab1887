"""How peft stores LoRA on stacked experts, which it calls `target_parameters`.

It wraps the experts' module once for each adapted projection, and folds the experts into each factor's rank: A is
[experts x rank, inputs], and B is [outputs, rank x experts].
"""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from nemo_rl.checkpoint.shards import Box, LazyTensor
from nemo_rl.models.adapted_layers import expert_layers, is_expert_layer
from nemo_rl.models.experts.stacked import ADAPTER_SUFFIX


class Wrapper(NamedTuple):
    """One of peft's LoRA layers, and its name in the adapted model."""

    path: str
    module: Any


def parameter_wrappers(adapted: Any) -> dict[str, Wrapper]:
    """Return the wrappers that peft has put into a model for its `target_parameters`, by each parameter's name."""
    from peft.tuners.lora import ParamWrapper  # here, because importing peft takes a second

    return {
        f"{path.replace('.base_layer', '')}.{module.parameter_name}": Wrapper(path, module)
        for path, module in adapted.named_modules()
        if isinstance(module, ParamWrapper)
    }


def expert_wrappers(adapted: Any, model: Any) -> dict[str, Wrapper]:
    """Return those of them that are on stacked experts, by our name for the layer. `model` is without peft's layers."""
    layers = set(expert_layers(model))
    wrappers = {name + ADAPTER_SUFFIX: wrapper for name, wrapper in parameter_wrappers(adapted).items()}
    return {layer: wrapper for layer, wrapper in wrappers.items() if layer in layers}


def peft_paths(model: Any, layers: list[str]) -> dict[str, str]:
    """Return the name of the module that holds each layer's factors, once peft has adapted exactly these layers."""
    paths = {}
    for layer in layers:
        if not is_expert_layer(model, layer):
            paths[layer] = layer
            continue
        path = layer.rpartition(".")[0]
        parameters = model.get_submodule(path).named_parameters(recurse=False)
        in_order = [f"{path}.{name}{ADAPTER_SUFFIX}" for name, _ in parameters]
        # The wrappers of later parameters go around those of earlier ones.
        outer = [other for other in in_order[in_order.index(layer) + 1 :] if other in layers]
        paths[layer] = path + ".base_layer" * len(outer)
    return paths


def to_peft(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the experts' factors as peft stores them."""
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def from_peft(a: LazyTensor, b: LazyTensor, num_experts: int) -> tuple[LazyTensor, LazyTensor]:
    """Return the experts' factors, given those that peft stores."""
    rank = a.shape[0] // num_experts
    return (
        LazyTensor((num_experts, rank, a.shape[1]), partial(_read_a, a, rank)),
        LazyTensor((num_experts, b.shape[0], rank), partial(_read_b, b, num_experts)),
    )


def _read_a(stored: LazyTensor, rank: int, box: Box) -> Tensor:
    experts, ranks, inputs = box
    rows = stored.read((slice(experts.start * rank, experts.stop * rank), inputs))
    return rows.unflatten(0, (-1, rank))[:, ranks]


def _read_b(stored: LazyTensor, num_experts: int, box: Box) -> Tensor:
    experts, outputs, ranks = box
    columns = stored.read((outputs, slice(ranks.start * num_experts, ranks.stop * num_experts)))
    return columns.unflatten(1, (-1, num_experts))[..., experts].permute(2, 0, 1)
