"""Liger's kernels for norms and feed-forward blocks, in place of our own fused layers."""

from functools import partial
from typing import Any

from torch import Tensor


def use_liger(model: Any) -> None:
    """Run this model's norms and feed-forward blocks with Liger's kernels.

    Liger's own patches are not used, because they change transformers' classes and so every model in the process.
    """
    from liger_kernel.transformers.functional import liger_rms_norm, liger_swiglu

    def norm(module: Any, hidden: Tensor) -> Tensor:
        return liger_rms_norm(hidden, module.weight, module.variance_epsilon, in_place=False)

    def feed_forward(module: Any, hidden: Tensor) -> Tensor:
        return module.down_proj(liger_swiglu(module.gate_proj(hidden), module.up_proj(hidden)))

    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = partial(norm, module)
        elif type(module).__name__.endswith("MLP") and model.config.hidden_act == "silu":
            module.forward = partial(feed_forward, module)
