"""Nearly half of what a transformer layer saves for its backward pass is a product or a SiLU of tensors that are
saved anyway. Computing those again costs no matrix product, so they are never kept."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Recipe = Callable[[], Tensor]


def saving_few_activations(offload: bool) -> torch.autograd.graph.saved_tensors_hooks:
    """With `offload`, the others wait in the CPU's memory."""
    return torch.autograd.graph.saved_tensors_hooks(partial(_pack, offload), lambda recipe: recipe())


def with_recipe(tensor: Tensor, recipe: Recipe) -> Tensor:
    """Say how to get a tensor back, so that it need not be kept either."""
    vars(tensor)["recipe"] = recipe
    return tensor


def _pack(offload: bool, tensor: Tensor) -> Recipe:
    if "recipe" in vars(tensor):
        return vars(tensor)["recipe"]
    shape, node = tensor.shape, tensor.grad_fn
    if node is not None and node.name() == "ViewBackward0":  # a linear layer flattens its input
        node = node.next_functions[0][0]
    if recipe := _recipe(node):
        return lambda: recipe().reshape(shape)
    is_a_mask = not (tensor.requires_grad or tensor.is_contiguous())  # CUDA's kernels need its padded strides
    if offload and not is_a_mask and not any(isinstance(each, nn.Parameter) for each in (tensor, tensor._base)):
        host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        return partial(host.copy_(tensor.detach(), non_blocking=True).to, tensor.device, non_blocking=True)
    return tensor.detach().detach


def _recipe(node: Any) -> Recipe | None:
    """A node runs backward after all that use its output, so what it has saved is still there for them."""
    name = node and node.name()
    if name == "SiluBackward0":
        return lambda: F.silu(node._saved_self)
    # A product saves both factors only if both need a gradient.
    if name == "MulBackward0" and all(source is not None for source, _ in node.next_functions):
        return lambda: node._saved_self * node._saved_other
    return None
