"""An fp32 master weight that is stored as the model's bf16 weight plus 16 more bits.

bf16 is the upper half of fp32. So the weight that the model computes with already holds half of its master, and a
separate fp32 copy would store that half twice.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_MAX_REMAINDER = torch.iinfo(torch.int16).max


@dataclass(eq=False)
class SplitMaster:
    """What a bf16 parameter lacks of an fp32 one: the lower bits of its values, and a gradient in fp32."""

    remainder: Tensor  # int16: how many fp32 values the master lies beyond the weight
    grad: Tensor | None = None


def join(weights: list[Tensor], remainders: list[Tensor]) -> Tensor:
    """Return the master weights of these flat tensors, concatenated."""
    masters = concatenated(weights, torch.float32)
    masters.view(torch.int32).add_(concatenated(remainders, torch.int32))
    return masters


def split(masters: Tensor, weights: list[Tensor], remainders: list[Tensor]) -> None:
    """Store concatenated master weights as `weights` and `remainders`. `masters` is overwritten.

    Each weight is its master rounded to the nearest bf16, as a frozen model or an engine would round it.
    """
    copy_out(masters, weights)
    difference = masters.view(torch.int32)
    difference -= concatenated(weights, torch.float32).view(torch.int32)
    # A master exactly between two bf16 values can lie 2**15 beyond its weight. It then moves by its last bit.
    copy_out(difference.clamp_(max=_MAX_REMAINDER), remainders)


def concatenated(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Concatenate flat tensors and cast them, in one pass."""
    sizes = [len(tensor) for tensor in tensors]
    result = tensors[0].new_empty(sum(sizes), dtype=dtype)
    torch._foreach_copy_(result.split(sizes), tensors)
    return result


def copy_out(source: Tensor, tensors: list[Tensor]) -> None:
    """Undo `concatenated`: copy each stretch of `source` into its tensor."""
    torch._foreach_copy_(tensors, source.split([len(tensor) for tensor in tensors]))
