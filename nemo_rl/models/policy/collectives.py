"""Communication that gradients flow back through. A group of None is this rank alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None


def size(group: Group) -> int:
    return group.size() if group else 1


def rank(group: Group) -> int:
    return group.rank() if group else 0


def span(length: int, group: Group) -> range:
    """This rank's share of so many things."""
    return range(length * rank(group) // size(group), length * (rank(group) + 1) // size(group))


def sum_parts(part: Tensor, group: Group) -> Tensor:
    """A sum after which every rank computes the whole loss, and so has the whole gradient."""
    return _exchange(part, group, _all_reduce, lambda gradient, group: gradient)


def all_reduce(part: Tensor, group: Group) -> Tensor:
    """A sum after which each rank has only a part of the gradient."""
    return _exchange(part, group, _all_reduce, _all_reduce)


def all_gather(part: Tensor, group: Group, dim: int = 0) -> Tensor:
    return _exchange(part.movedim(dim, 0), group, _all_gather, _reduce_scatter).movedim(0, dim)


def reduce_scatter(part: Tensor, group: Group, dim: int = 0) -> Tensor:
    return _exchange(part.movedim(dim, 0), group, _reduce_scatter, _all_gather).movedim(0, dim)


def all_to_all(parts: Tensor, group: Group) -> Tensor:
    """Entry r goes to rank r, and comes from it."""
    return _exchange(parts, group, _all_to_all, _all_to_all)


def _exchange(tensor: Tensor, group: Group, there: Callable[..., Tensor], back: Callable[..., Tensor]) -> Tensor:
    if size(group) == 1:
        return tensor
    return _Exchange.apply(tensor, partial(there, group=group), partial(back, group=group))


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Callable[..., Tensor], back: Callable[..., Tensor]) -> Tensor:
        ctx.back = back
        return there(tensor.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient.contiguous()), None, None


def _all_reduce(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    dist.all_reduce(result := tensor.clone(), group=group)
    return result


def _all_gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    result = tensor.new_empty(len(tensor) * group.size(), *tensor.shape[1:])
    dist.all_gather(list(result.tensor_split(group.size())), tensor, group=group)
    return result


def _reduce_scatter(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    parts = list(tensor.tensor_split(group.size()))
    dist.reduce_scatter(result := torch.empty_like(parts[0]), parts, group=group)
    return result


def _all_to_all(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    dist.all_to_all_single(result := torch.empty_like(tensor), tensor, group=group)
    return result
