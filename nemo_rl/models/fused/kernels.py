"""The arithmetic between a layer's matrix products, as plain functions that `torch.compile` makes one kernel each of.

They take tensors with the tokens first, and know nothing of autograd.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["silu", "gelu_pytorch_tanh"]

log = logging.getLogger("nemo_rl")

_MOST_VARIANTS = 32  # of a kernel: one for each width and layout in memory, in each of a run's models


def norm(inputs: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the RMS norm of each row, and the reciprocal of its RMS. The arithmetic is in fp32."""
    length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
    scale = torch.addcmul(torch.full_like(length, eps), length, length, value=1 / inputs.shape[-1]).rsqrt_()
    return normalised(inputs, gain, scale), scale


def normalised(inputs: Tensor, gain: Tensor, scale: Tensor) -> Tensor:
    """Return `norm`'s output, given its scale."""
    return (inputs * scale).mul_(gain).to(inputs.dtype)


def norm_gradients(d_output: Tensor, inputs: Tensor, gain: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradient of `norm`'s inputs, and each row's term in that of its gain."""
    unit = inputs * scale
    d_gain = d_output * unit
    along = (d_gain * gain).mean(-1, keepdim=True)
    d_inputs = (d_output.float() * gain).addcmul_(unit, along, value=-1).mul_(scale)
    return d_inputs.to(inputs.dtype), d_gain


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to [tokens, heads, size]. It turns channel i with channel i + n, for angles of [tokens, 1, n]."""
    half = cos.shape[-1]
    first, second, unrotated = heads.split_with_sizes([half, half, heads.shape[-1] - 2 * half], dim=-1)
    turned = [(first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)]
    return torch.cat([*turned, unrotated] if unrotated.numel() else turned, dim=-1)


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Return the activation of `gate` times `up`."""
    return _activate(gate, activation).mul_(up)


def gated_gradients(d_output: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Return the gradients of `gated`'s two inputs, side by side."""
    d_activated = d_output * up
    if activation == "silu":
        d_gate = torch.ops.aten.silu_backward(d_activated, gate)
    else:
        d_gate = torch.ops.aten.gelu_backward(d_activated, gate, approximate="tanh")
    return torch.cat([d_gate, gated(gate, d_output, activation)], dim=-1)


def _activate(gate: Tensor, activation: Activation) -> Tensor:
    return F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")


class Kernels(NamedTuple):
    """The functions above, either as they are or compiled."""

    are_compiled: bool
    norm: Callable[..., tuple[Tensor, Tensor]]
    normalised: Callable[..., Tensor]
    norm_gradients: Callable[..., tuple[Tensor, Tensor]]
    rotate: Callable[..., Tensor]
    gated: Callable[..., Tensor]
    gated_gradients: Callable[..., Tensor]


@cache
def kernels(compiled: bool) -> Kernels:
    """Return the kernels. All layers and models of a process share them, so each is compiled once."""
    functions: list[Any] = [norm, normalised, norm_gradients, rotate, gated, gated_gradients]
    return Kernels(compiled, *(map(_Compiled, functions) if compiled else functions))


class _Compiled:
    """A function that is compiled for any number of tokens, with all other sizes as constants.

    torch keeps the result on disk, so only a machine's first run waits for its compiler.
    """

    has_failed = False  # then no other is tried either

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled = torch.compile(function, dynamic=False)

    def __call__(self, *arguments: Any) -> Any:
        if _Compiled.has_failed or len(arguments[0]) < 2:  # torch would compile these sizes by themselves
            return self._function(*arguments)
        config = torch._dynamo.config
        if config.recompile_limit < _MOST_VARIANTS:  # each thread has its own, and CUDA's backward pass has a thread
            config.recompile_limit = _MOST_VARIANTS
        # A view or a tensor with a gradient would be a variant of its own.
        detached = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
        for each in detached:
            if isinstance(each, Tensor) and each.dim() > 1:
                torch._dynamo.maybe_mark_dynamic(each, 0)
        try:
            with torch.no_grad():
                return self._compiled(*detached)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            _Compiled.has_failed = True
            log.warning("The fused layers run without torch.compile, which has failed: %s", error.inner_exception)
            return self._function(*arguments)
