"""The experts of a mixture. vLLM's own CPU router, which is plain PyTorch, chooses them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

_select_backend = unquantized_fused_moe_method.select_unquantized_moe_backend
_check_config = FusedMoEConfig.__post_init__


def _gated(activation: Callable[[Tensor], Tensor], projected: Tensor) -> Tensor:
    gate, up = projected.chunk(2, dim=-1)
    return activation(gate) * up


def _clamped_swiglu(projected: Tensor) -> Tensor:
    """Return the activation of gpt-oss, whose gates and values alternate."""
    gate = projected[..., 0::2].clamp(max=7.0)
    up = projected[..., 1::2].clamp(min=-7.0, max=7.0)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


# By the values of vLLM's `MoEActivation`.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": partial(_gated, F.silu),
    "gelu": partial(_gated, F.gelu),
    "gelu_tanh": partial(_gated, partial(F.gelu, approximate="tanh")),
    "swigluoai": _clamped_swiglu,
    "silu_no_mul": F.silu,
    "gelu_no_mul": F.gelu,
    "relu2_no_mul": lambda projected: F.relu(projected).square(),
}


def install() -> None:
    """Put this kernel in place of vLLM's, and tell vLLM what it can compute."""
    kernel = CPUUnquantizedExperts
    kernel.apply = apply_experts
    kernel.process_weights_after_loading = lambda self, layer: None  # it needs no padding and no packing
    kernel._supports_grouped_gemm = staticmethod(lambda moe_config: (True, None))
    kernel._supports_no_act_and_mul = staticmethod(lambda: True)
    kernel._supports_activation = staticmethod(lambda activation: activation.value in _ACTIVATIONS)
    unquantized_fused_moe_method.select_unquantized_moe_backend = _select_cpu_backend
    FusedMoEConfig.__post_init__ = _allow_experts_without_gates


def apply_experts(
    kernel: Any,
    *,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any,
    expert_map: Tensor | None,
    apply_router_weight_on_input: bool,
    **_: Any,
) -> None:
    """Write the weighted sum of each token's experts to `output`. `expert_map` has -1 for another rank's experts."""
    chosen = topk_ids.long()
    if expert_map is not None:
        chosen = expert_map[chosen]
    total = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert in chosen[chosen >= 0].unique().tolist():
        tokens, choices = torch.where(chosen == expert)
        up_bias = None if kernel.w1_bias is None else kernel.w1_bias[expert]
        down_bias = None if kernel.w2_bias is None else kernel.w2_bias[expert]
        inner = _ACTIVATIONS[activation.value](F.linear(hidden_states[tokens], w1[expert], up_bias))
        result = F.linear(inner, w2[expert], down_bias).float()
        if not apply_router_weight_on_input:  # otherwise vLLM has applied the weights already
            result = result * topk_weights[tokens, choices, None]
        total.index_add_(0, tokens, result)
    output.copy_(total)


def _allow_experts_without_gates(moe_config: Any) -> None:
    """Run vLLM's checks of a layer's config. The last of them says that its CPU kernel needs gates; ours does not."""
    try:
        _check_config(moe_config)
    except NotImplementedError as error:
        if not str(error).startswith("is_act_and_mul=False"):
            raise


def _select_cpu_backend(moe_config: Any) -> Any:
    """Choose the kernel as if there were no adapter. With LoRA on any layer, vLLM would take Triton's."""
    moe_config.is_lora_enabled = False
    return _select_backend(moe_config)
