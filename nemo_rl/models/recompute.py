"""Nearly half of what a transformer layer saves for its backward pass is a product or a SiLU of tensors that are
saved anyway. Computing those again costs no matrix product, so they are never kept."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Recipe = Callable[[], Tensor]


def recomputing_cheap_activations() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda recipe: recipe())


def with_recipe(tensor: Tensor, recipe: Recipe) -> Tensor:
    """Say how to get a tensor back, so that it need not be kept either."""
    vars(tensor)["recipe"] = recipe
    return tensor


def _pack(tensor: Tensor) -> Recipe:
    if "recipe" in vars(tensor):
        return vars(tensor)["recipe"]
    shape, node = tensor.shape, tensor.grad_fn
    if node is not None and node.name() == "ViewBackward0":  # a linear layer flattens its input
        node = node.next_functions[0][0]
    if recipe := _recipe(node):
        return lambda: recipe().reshape(shape)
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
