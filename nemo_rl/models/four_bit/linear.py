"""A linear layer whose frozen weight is in 4 bits."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nemo_rl.models.four_bit.tensors import Format, dequantize


class FourBitLinear(nn.Module):
    """Takes the place of a linear layer, and dequantises its weight for each product.

    The weight is in the buffers `codes` and `scales`, whose values are unset. They are not parameters, because FSDP
    would round the scales to the compute dtype. So every data-parallel rank holds them whole.
    """

    codes: Tensor
    scales: Tensor

    def __init__(self, layer: Any, format: Format, dtype: torch.dtype) -> None:
        super().__init__()
        self.is_transposed = isinstance(layer, Conv1D)
        self._quant_type = format.quant_type
        self._dtype = dtype
        self.out_features, self.in_features = (layer.weight.T if self.is_transposed else layer.weight).shape
        shape = format.codes_shape(layer.weight.numel())
        self.register_buffer("codes", layer.weight.new_empty(shape, dtype=torch.uint8))
        self.register_buffer("scales", layer.weight.new_empty(shape[:1], dtype=torch.float32))
        self.register_parameter("bias", layer.bias)

    @property
    def weight(self) -> Tensor:
        """The dequantised weight, for a model that reads it in place of calling the layer, as Mamba does."""
        return self.weight_from(self.codes, self.scales)

    def weight_from(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Return the weight that the replaced layer would have for these codes and scales."""
        matrix = self._dequantized(codes, scales, self._dtype)
        return matrix.T.contiguous() if self.is_transposed else matrix

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """Return the dequantised weight as [outputs, inputs]."""
        return self._dequantized(self.codes, self.scales, dtype)

    def _dequantized(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        shape = (self.out_features, self.in_features)
        return dequantize(codes, scales, self._quant_type, dtype)[: math.prod(shape)].view(shape)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features)
        return self.add_output(None, rows).unflatten(0, inputs.shape[:-1])

    # A compiler would see that both passes dequantise the same codes, and keep the first result for the second.
    @torch.compiler.disable
    def add_output(self, change: Tensor | None, rows: Tensor) -> Tensor:
        """Return the layer's output plus an adapter's `change`, which goes into the product before that is rounded."""
        output = _Product.apply(change, rows, self)
        return output if self.bias is None else output + self.bias


class _Product(torch.autograd.Function):
    """Computes `change + rows @ weight.T`. It keeps no tensor for the backward pass, which dequantises again."""

    @staticmethod
    def forward(ctx: Any, change: Tensor | None, rows: Tensor, layer: FourBitLinear) -> Tensor:
        ctx.layer = layer
        matrix = layer.matrix(rows.dtype)
        if change is None:
            return F.linear(rows, matrix)
        return torch.addmm(change, rows, matrix.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        for_change, for_rows, _ = ctx.needs_input_grad
        change_gradient = gradient if for_change else None
        rows_gradient = gradient @ ctx.layer.matrix(gradient.dtype) if for_rows else None
        return change_gradient, rows_gradient, None
