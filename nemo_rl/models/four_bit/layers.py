"""Which of a model's layers are held in 4 bits, and putting them into a model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from nemo_rl.checkpoint.shards import Weights
from nemo_rl.models.four_bit.linear import FourBitLinear
from nemo_rl.models.four_bit.tensors import Format, FourBitTensor, quantized
from nemo_rl.models.huggingface import decoder_layers, named_weights, skeleton

Formats = dict[str, Format]  # by the name of the layer


def part_names(layer: str) -> tuple[str, str]:
    """Return the names of a 4-bit layer's codes and scales, which take the place of its weight's."""
    return f"{layer}.codes", f"{layer}.scales"


def quantizable_layers(model: Any) -> dict[str, Any]:
    """Return the plain linear layers inside the decoder layers, by name. That leaves out the head and any tower."""
    inside = {module for layer in decoder_layers(model) for module in layer.modules()}
    return {name: each for name, each in model.named_modules() if each in inside and type(each) in (nn.Linear, Conv1D)}


def in_four_bits(weights: Weights, model: Any) -> Weights:
    """Return the weights with those of the quantizable layers in NF4.

    A model that is in 4 bits already stays as it is, with any layers that its maker left unquantised.
    """
    if formats_in(weights, model):
        return weights
    result = dict(weights)
    for name, layer in quantizable_layers(model).items():
        result[f"{name}.weight"] = quantized(weights[f"{name}.weight"], is_transposed=isinstance(layer, Conv1D))
    return result


def formats_in(weights: Weights, model: Any) -> Formats:
    """Return the format of each quantizable layer whose weight is in 4 bits."""
    formats = {}
    for layer in quantizable_layers(model):
        weight = weights[f"{layer}.weight"]
        if isinstance(weight, FourBitTensor):
            formats[layer] = weight.format
    return formats


def codes_and_scales(weights: Weights) -> Weights:
    """Return the parts of the weights that are in 4 bits, by their names in a model with 4-bit layers."""
    parts: Weights = {}
    for name, weight in weights.items():
        if isinstance(weight, FourBitTensor):
            parts.update(zip(part_names(name.removesuffix(".weight")), (weight.codes, weight.scales), strict=True))
    return parts


def use_four_bit_layers(model: Any, formats: Mapping[str, Format], dtype: torch.dtype) -> None:
    """Replace the named layers by 4-bit ones, with their values unset. Adapters are added afterwards."""
    for name, format in formats.items():
        model.set_submodule(name, FourBitLinear(model.get_submodule(name), format, dtype).eval())


def blank_four_bit_model(config: Any, formats: Formats, dtype: torch.dtype, device: torch.device) -> Any:
    """Return a model with these layers in 4 bits and its weights unset. It is never allocated in `dtype` as a whole."""
    model = skeleton(config)
    use_four_bit_layers(model, formats, dtype)
    for tensor in named_weights(model).values():
        if isinstance(tensor, nn.Parameter):
            empty = torch.empty(tensor.shape, dtype=dtype, device=device)
            torch.utils.swap_tensors(tensor, nn.Parameter(empty, requires_grad=False))
    allocate_codes(model, device)
    return model.to(device)


def allocate_codes(module: nn.Module, device: torch.device) -> None:
    """Give memory to the codes and scales within a module that are still on the meta device."""
    for layer in module.modules():
        if isinstance(layer, FourBitLinear) and layer.codes.is_meta:
            layer.codes = torch.empty(layer.codes.shape, dtype=torch.uint8, device=device)
            layer.scales = torch.empty(layer.scales.shape, dtype=torch.float32, device=device)
