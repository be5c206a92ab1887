"""The norm, RoPE and the gated activation, each as one node of autograd's graph.

They keep only their inputs. A product that needs their output for its own backward pass gets it from `recompute`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.fused.kernels import Activation, Kernels


def rms_norm(inputs: Tensor, weight: Tensor, offset: float, eps: float, kernels: Kernels) -> Tensor:
    """Normalise the last dimension, and multiply it by `offset + weight`."""
    if inputs.is_cuda and not offset and not kernels.are_compiled:  # torch has a fused kernel there
        return F.rms_norm(inputs, weight.shape, weight, eps)
    gain = weight.float() + offset if offset else weight
    if not (torch.is_grad_enabled() or kernels.are_compiled):
        return kernels.norm(inputs, gain, eps)[0]
    rows = inputs.reshape(-1, inputs.shape[-1])
    output = _Norm.apply(rows, gain, eps, kernels) if torch.is_grad_enabled() else kernels.norm(rows, gain, eps)[0]
    return output.view(inputs.shape)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels) -> Tensor:
    """Apply RoPE to [tokens, heads, size]."""
    return _Rotate.apply(heads, cos, sin, kernels) if torch.is_grad_enabled() else kernels.rotate(heads, cos, sin)


def gated(projected: list[Tensor], activation: Activation, kernels: Kernels) -> Tensor:
    """Apply a gated activation to what `project` gives for the gate and the up projection of [tokens, width]."""
    if torch.is_grad_enabled():
        return _Gated.apply(activation, kernels, *projected)
    return kernels.gated(*_gate_and_up(projected), activation)


def _gate_and_up(projected: Any) -> Any:
    return projected[0].chunk(2, dim=-1) if len(projected) == 1 else projected


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gain: Tensor, eps: float, kernels: Kernels) -> Tensor:
        output, scale = kernels.norm(inputs, gain, eps)
        ctx.save_for_backward(inputs, gain, scale)
        ctx.kernels = kernels
        ctx.recompute = kernels.normalised
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        d_inputs, d_gain = ctx.kernels.norm_gradients(d_output, *ctx.saved_tensors)
        return d_inputs, d_gain.sum(0) if ctx.needs_input_grad[1] else None, None, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels) -> Tensor:
        ctx.settings = cos, sin, kernels  # all layers share the angles
        return kernels.rotate(heads, cos, sin)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, kernels = ctx.settings
        return kernels.rotate(d_output.contiguous(), cos, -sin), None, None, None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, kernels: Kernels, *projected: Tensor) -> Tensor:
        ctx.save_for_backward(*projected)
        ctx.settings = activation, kernels
        ctx.recompute = lambda *projected: kernels.gated(*_gate_and_up(projected), activation)
        return ctx.recompute(*projected)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        activation, kernels = ctx.settings
        projected = ctx.saved_tensors
        gradients = kernels.gated_gradients(d_output, *_gate_and_up(projected), activation)
        return None, None, *gradients.chunk(len(projected), dim=-1)
