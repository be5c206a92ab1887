"""LoRA for linear layers, as both the trainer and the built-in engine compute it.

In bf16, a small change is lost when it is added to a number that is already rounded. That happens to the weight when an
adapter is merged, and to the layer's output in peft. So here the change goes into the matrix product's fp32
accumulator, and the sum is rounded once.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nemo_rl.models.four_bit.linear import FourBitLinear
from nemo_rl.models.fused.linear import add_product


def linear_layers(model: Any) -> dict[str, Any]:
    """Return the linear layers that an adapter can change, which are those of the model's body, by name."""
    body = set(model.base_model.modules())
    layers = {}
    for name, layer in model.named_modules():
        is_router = type(layer).__name__.endswith("Router")  # Llama 4's is an nn.Linear that also picks the experts
        if layer in body and isinstance(layer, nn.Linear | Conv1D) and not is_router:
            layers[name] = layer
    return layers


def matrix_of(layer: Any) -> Tensor:
    """Return the layer's weight as [outputs, inputs]. GPT-2's layers store its transpose."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def adapted_forward(layer: Any, inputs: Tensor) -> Tensor:
    """Compute a linear layer's output with its adapters."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    change = adapter_output(layer, rows)
    if isinstance(layer, FourBitLinear):
        output = layer.add_output(change, rows)
    elif type(layer).forward in (nn.Linear.forward, Conv1D.forward):
        output = add_product(change, rows, matrix_of(layer))
        if layer.bias is not None:
            output = output + layer.bias
    else:  # a subclass that computes more than a matrix product
        output = type(layer).forward(layer, rows)
        if change is not None:
            output = output + change
    return output.unflatten(0, inputs.shape[:-1])


def adapter_output(layer: Any, rows: Tensor) -> Tensor | None:
    """Return what the layer's adapters add to its output, or None if it has none that is on."""
    change = None
    if hasattr(layer, "frozen_lora_A"):
        change = add_product(change, F.linear(rows, layer.frozen_lora_A.weight), layer.frozen_lora_B.weight)
    if hasattr(layer, "lora_A") and not layer._disable_adapters:
        low_rank = F.linear(layer.lora_dropout(rows), layer.lora_A.weight) * layer.lora_scaling
        change = add_product(change, low_rank, layer.lora_B.weight)
    return change
