"""Faster linear layers for decoding on a CPU, with weights prepacked into oneDNN's blocked layout.

A plain matrix product repacks the weights on every call. With the few rows of a decoding step, that costs as much as
the arithmetic, so we repack once per weight update.
"""

from functools import partial

import torch
from torch import Tensor, nn

from nemo_rl.models.adapted_linear import adapted_forward, adapter_output

_TYPICAL_ROWS = 32


def block_weights(model: nn.Module) -> None:
    """Make the model's linear layers use prepacked weights, where the CPU supports that."""
    for linear in _supported_linears(model):
        blocked = torch.ops.mkldnn._reorder_linear_weight(linear.weight.data, _TYPICAL_ROWS)
        linear.forward = partial(_blocked_forward, linear, blocked)  # type: ignore[method-assign]


def unblock_weights(model: nn.Module) -> None:
    """Drop the prepacked weights, and restore the layers' usual forward pass."""
    for module in model.modules():
        if type(module) is not nn.Linear:
            continue
        if hasattr(module, "frozen_lora_A"):
            module.forward = partial(adapted_forward, module)  # type: ignore[method-assign]
        else:
            vars(module).pop("forward", None)


def _blocked_forward(layer: nn.Linear, weight: Tensor, rows: Tensor) -> Tensor:
    change = adapter_output(layer, rows)
    if change is None:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, layer.bias, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(rows, change, weight, layer.bias, "add")  # adds before rounding


def _supported_linears(model: nn.Module) -> list[nn.Linear]:
    if not torch.backends.mkldnn.is_available() or torch.cpu.get_capabilities()["architecture"] != "x86_64":
        return []
    dtypes = {torch.float32, torch.bfloat16} if torch.ops.mkldnn._is_mkldnn_bf16_supported() else {torch.float32}
    return [m for m in model.modules() if type(m) is nn.Linear and m.weight.is_cpu and m.weight.dtype in dtypes]
