"""Differentiable collectives. A group of None means this rank alone, and makes each of them a no-op."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None


def size(group: Group) -> int:
    """Return the number of ranks in the group."""
    return group.size() if group else 1


def rank(group: Group) -> int:
    """Return this rank's index in the group."""
    return group.rank() if group else 0


def span(length: int, group: Group) -> range:
    """Return this rank's contiguous share of `range(length)`."""
    return range(length * rank(group) // size(group), length * (rank(group) + 1) // size(group))


def sum_parts(part: Tensor, group: Group) -> Tensor:
    """All-reduce, with the identity as its backward pass.

    Use it when every rank goes on to compute the whole loss, and so already has the whole gradient.
    """
    return _differentiable(part, group, _all_reduce, lambda gradient, group: gradient)


def all_reduce(part: Tensor, group: Group) -> Tensor:
    """All-reduce in both passes. Use it when each rank gets only a part of the result's gradient."""
    return _differentiable(part, group, _all_reduce, _all_reduce)


def all_gather(part: Tensor, group: Group, dim: int = 0) -> Tensor:
    """Concatenate the ranks' tensors along `dim`. The backward pass is a reduce-scatter."""
    return _differentiable(part.movedim(dim, 0), group, _all_gather, _reduce_scatter).movedim(0, dim)


def reduce_scatter(part: Tensor, group: Group, dim: int = 0) -> Tensor:
    """Sum the ranks' tensors and keep this rank's slice along `dim`. The backward pass is an all-gather."""
    return _differentiable(part.movedim(dim, 0), group, _reduce_scatter, _all_gather).movedim(0, dim)


def all_to_all(parts: Tensor, group: Group) -> Tensor:
    """Send `parts[r]` to rank r, and return a tensor whose entry r came from rank r."""
    return _differentiable(parts, group, _all_to_all, _all_to_all)


def exchange_rows(rows: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    """Send the next `sent[r]` rows to each rank r, and return the `received[r]` rows from each, in their order."""
    forward_op = partial(_exchange_rows, sent, received)
    return _differentiable(rows, group, forward_op, partial(_exchange_rows, received, sent))


def _differentiable(
    tensor: Tensor, group: Group, forward_op: Callable[..., Tensor], backward_op: Callable[..., Tensor]
) -> Tensor:
    if size(group) == 1:
        return tensor
    return _Collective.apply(tensor, partial(forward_op, group=group), partial(backward_op, group=group))


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, forward_op: Callable[..., Tensor], backward_op: Callable[..., Tensor]
    ) -> Tensor:
        ctx.backward_op = backward_op
        return forward_op(tensor.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_op(gradient.contiguous()), None, None


def _all_reduce(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    result = tensor.clone()
    dist.all_reduce(result, group=group)
    return result


def _all_gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    result = tensor.new_empty(len(tensor) * group.size(), *tensor.shape[1:])
    dist.all_gather(list(result.tensor_split(group.size())), tensor, group=group)
    return result


def _reduce_scatter(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    parts = list(tensor.tensor_split(group.size()))
    result = torch.empty_like(parts[0])
    dist.reduce_scatter(result, parts, group=group)
    return result


def _all_to_all(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    result = torch.empty_like(tensor)
    dist.all_to_all_single(result, tensor, group=group)
    return result


def _exchange_rows(sent: list[int], received: list[int], rows: Tensor, group: dist.ProcessGroup) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows, received, sent, group=group)
    return result
