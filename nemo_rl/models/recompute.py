"""Saving activation memory by recomputing cheap elementwise operations in the backward pass.

Nearly half of what a transformer layer saves for its backward pass is a norm, an elementwise product or a SiLU of
tensors that are saved anyway. Recomputing those needs no matrix product, so they are never kept.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Recompute = Callable[[], Tensor]  # returns a saved tensor when the backward pass needs it

_RESHAPES = ("ViewBackward0", "SqueezeBackward1")


def recompute_activations(offload: bool) -> torch.autograd.graph.saved_tensors_hooks:
    """Return a context in which autograd recomputes cheap activations.

    With `offload`, it keeps the others on the CPU.
    """
    return torch.autograd.graph.saved_tensors_hooks(partial(_pack, offload), lambda recompute: recompute())


def recomputed_by(tensor: Tensor, recompute: Recompute) -> Tensor:
    """Mark a tensor with a function that rebuilds it, so that autograd need not keep it."""
    vars(tensor)["recompute"] = recompute
    return tensor


def rebuilder(tensor: Tensor) -> Recompute:
    """Return a function that gives the tensor again, and that keeps its memory only if nothing can recompute it."""
    return vars(tensor).get("recompute") or tensor.detach().detach


def _pack(offload: bool, tensor: Tensor) -> Recompute:
    """Return the function that autograd stores in place of a saved tensor."""
    if "recompute" in vars(tensor):
        return vars(tensor)["recompute"]
    shape = tensor.shape
    node = tensor.grad_fn
    while node is not None and node.name() in _RESHAPES:  # a linear layer flattens its input
        node = node.next_functions[0][0]
    recompute = _recompute_output_of(node)
    if recompute:
        return lambda: recompute().reshape(shape)
    # A copy would lose the padded strides that CUDA's attention kernels need in a mask.
    is_mask = not (tensor.requires_grad or tensor.is_contiguous())
    is_parameter = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
    if offload and not is_mask and not is_parameter:
        host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        host.copy_(tensor.detach(), non_blocking=True)
        return partial(host.to, tensor.device, non_blocking=True)
    detached = tensor.detach()  # holding the tensor itself would make a reference cycle with its node
    return detached.detach


def _recompute_output_of(node: Any) -> Recompute | None:
    """Return a function that recomputes an autograd node's output from its saved inputs, or None if that is not cheap.

    A node's backward runs after those of all nodes that use its output, so its saved inputs are still there for them.
    """
    if node is None:
        return None
    if hasattr(node, "recompute"):  # one of the fused operations
        return lambda: node.recompute(*node.saved_tensors)
    name = node.name()
    if name == "SiluBackward0":
        return lambda: F.silu(node._saved_self)
    # A product saves both factors only if both need a gradient.
    if name == "MulBackward0" and all(source is not None for source, _ in node.next_functions):
        return lambda: node._saved_self * node._saved_other
    return None
