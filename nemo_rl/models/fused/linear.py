"""The matrix products of linear layers: several joined into one, and the fastest kernel for a decoding step."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_ROWS = 64
_ROW_MULTIPLE = 8  # the numbers in a vector register


def linear(inputs: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(inputs, matrix, bias)`."""
    if not _is_a_cpu_decoding_step(inputs):
        return F.linear(inputs, matrix, bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    addend = None if bias is None else bias.expand(len(rows), -1)
    return _product_of_few_rows(addend, rows, matrix).view(*inputs.shape[:-1], -1)


def add_product(addend: Tensor | None, rows: Tensor, matrix: Tensor) -> Tensor:
    """Return `addend + rows @ matrix.T`, rounded once."""
    if _is_a_cpu_decoding_step(rows) and matrix.is_contiguous():
        return _product_of_few_rows(addend, rows, matrix)
    if addend is None:
        return F.linear(rows, matrix)
    return torch.addmm(addend, rows, matrix.T)


def _product_of_few_rows(addend: Tensor | None, rows: Tensor, matrix: Tensor) -> Tensor:
    """Compute the transposed product, with the weights as its first factor.

    A BLAS repacks the second factor in every call, which with few rows costs as much as the arithmetic.
    """
    count = len(rows)
    padding = -count % _ROW_MULTIPLE if count > _ROW_MULTIPLE else 0
    rows = F.pad(rows, (0, 0, 0, padding)) if padding else rows.contiguous()
    product = torch.ops.mkldnn._linear_pointwise
    if addend is None:
        columns = product.default(matrix, rows, None, "none", [], "")
    else:
        columns = product.binary(matrix, F.pad(addend.T, (0, padding)).contiguous(), rows, None, "add")
    return columns.T[:count].contiguous()


def plain_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """The forward pass of a linear layer that has no adapter."""
    return linear(inputs, layer.weight, layer.bias)


def project(inputs: Tensor, layers: Sequence[Any]) -> list[Tensor]:
    """Apply several linear layers to the same inputs.

    If one product can compute them all, the result is one tensor with their outputs side by side. Otherwise, as when
    they have adapters or FSDP has gathered their weights one by one, it has a tensor for each.
    """
    if not (all(map(is_plain, layers)) and _are_adjacent([layer.weight for layer in layers])):
        return [layer(inputs) for layer in layers]
    weights = [layer.weight for layer in layers]
    is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
    matrix = _JoinWeights.apply(*weights) if is_trained else _joined(weights)
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return [linear(inputs, matrix, bias)]


def is_plain(layer: Any) -> bool:
    """Return whether a layer computes nothing but its product with a floating-point weight, plus its bias."""
    if type(layer) is not nn.Linear:
        return False
    forward = vars(layer).get("forward")
    has_other_forward = forward is not None and getattr(forward, "func", None) is not plain_forward
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    return not has_other_forward and not has_hooks and layer.weight.is_floating_point()


def lay_side_by_side(weights: Sequence[nn.Parameter]) -> None:
    """Move weights that have not been set yet into one buffer, so that `project` can join them without a copy."""
    buffer = weights[0].new_empty(sum(map(len, weights)), weights[0].shape[1])
    for weight, rows in zip(weights, buffer.split([len(weight) for weight in weights]), strict=True):
        weight.data = rows


def _are_adjacent(weights: Sequence[Tensor]) -> bool:
    return all(
        first.untyped_storage() is second.untyped_storage()
        and first.storage_offset() + first.numel() == second.storage_offset()
        for first, second in pairwise(weights)
    )


def _joined(weights: Sequence[Tensor]) -> Tensor:
    first = weights[0]
    return first.as_strided((sum(weight.shape[0] for weight in weights), first.shape[1]), first.stride())


class _JoinWeights(torch.autograd.Function):
    """Views adjacent weights as one matrix, and gives each its rows of the gradient."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.heights = [len(weight) for weight in weights]
        return _joined(weights)

    @staticmethod
    def backward(ctx: Any, d_matrix: Tensor) -> tuple[Tensor, ...]:
        return d_matrix.split(ctx.heights)


def _is_a_cpu_decoding_step(inputs: Tensor) -> bool:
    is_few = 0 < inputs.numel() <= _FEW_ROWS * inputs.shape[-1]
    return is_few and inputs.is_cpu and torch.is_inference_mode_enabled() and inputs.dtype in _onednn_dtypes()


@cache
def _onednn_dtypes() -> set[torch.dtype]:
    if not torch.backends.mkldnn.is_available() or torch.cpu.get_capabilities()["architecture"] != "x86_64":
        return set()
    return {torch.float32, torch.bfloat16} if torch.ops.mkldnn._is_mkldnn_bf16_supported() else {torch.float32}
