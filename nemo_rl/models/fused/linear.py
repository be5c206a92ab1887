"""The matrix products of linear layers: several joined into one, and the fastest kernel for a decoding step."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FAST_ROW_COUNTS = (1, 2, 4, 8, 16, 32, 48, 64)  # between these, MKL's kernel takes up to twice as long


def linear(inputs: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(inputs, matrix, bias)`."""
    if not _is_a_cpu_decoding_step(inputs):
        return F.linear(inputs, matrix, bias)
    rows = inputs.flatten(0, -2)
    output = _product_of_few_rows(None if bias is None else bias.expand(len(rows), -1), rows, matrix)
    return output if rows is inputs else output.view(*inputs.shape[:-1], -1)


def add_product(addend: Tensor | None, rows: Tensor, matrix: Tensor) -> Tensor:
    """Return `addend + rows @ matrix.T`, rounded once."""
    if _is_a_cpu_decoding_step(rows):
        return _product_of_few_rows(addend, rows, matrix)
    if addend is None:
        return F.linear(rows, matrix)
    return torch.addmm(addend, rows, matrix.T)


def _product_of_few_rows(addend: Tensor | None, rows: Tensor, matrix: Tensor) -> Tensor:
    """Compute the transposed product, with the weights as its first factor.

    A BLAS repacks the second factor in every call, which with few rows costs as much as the arithmetic.
    """
    count = len(rows)
    padding = fast_row_count(count) - count
    if padding:
        padded = None if addend is None else F.pad(addend, (0, 0, 0, padding))
        return _product_of_few_rows(padded, F.pad(rows, (0, 0, 0, padding)), matrix)[:count]
    columns = torch.mm(matrix, rows.t()) if addend is None else torch.addmm(addend.t(), matrix, rows.t())
    return columns.t().contiguous()


def fast_row_count(count: int) -> int:
    """Return the number of rows that a CPU's decoding step should be padded to."""
    return next((fast for fast in _FAST_ROW_COUNTS if fast >= count), count)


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
    is_few = inputs.dim() > 1 and 0 < inputs.numel() <= _FAST_ROW_COUNTS[-1] * inputs.shape[-1]
    return is_few and inputs.is_cpu and torch.is_inference_mode_enabled()
