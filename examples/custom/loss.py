"""A policy loss of your own: grpo.loss.name=examples/custom/loss.py:quadratic grpo.loss.kwargs.reach=0.3"""

from pydantic import PositiveFloat
from torch import Tensor


def quadratic(ratio: Tensor, advantages: Tensor, reach: PositiveFloat = 0.2) -> dict[str, Tensor]:
    """SPO (Xie et al. 2025): in place of a clip, a spring that holds each ratio at `reach` from 1."""
    spring = advantages.abs() / (2 * reach) * (ratio - 1).square()
    return {"loss": -advantages * ratio + spring, "spring": spring}  # the other terms are logged
