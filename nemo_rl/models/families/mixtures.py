"""The mixtures of experts gpt-oss, DeepSeek-V3 and GLM-4 MoE."""

from typing import Any

from nemo_rl.models.families.family import INPUTS, OUTPUTS, Family, MegatronMapping, ModuleSource, PlainAttention
from nemo_rl.models.families.llama import (
    ATTENTION,
    MEGATRON_EXPERTS,
    MEGATRON_HEAD_NORMS,
    MEGATRON_LAYER,
    megatron_shared_experts,
)

# Every rank computes the small latent vectors, and expands them into its own heads.
_LATENT_ATTENTION = {"q_proj": OUTPUTS, "q_b_proj": OUTPUTS, "kv_b_proj": OUTPUTS, "o_proj": INPUTS}

_GPT_OSS_LAYER = {
    **MEGATRON_LAYER,
    **MEGATRON_EXPERTS,
    "self_attention.core_attention.sinks": ModuleSource(("self_attn.sinks",), 0),
    "mlp.router": ModuleSource(("mlp.router",)),
}
_SIGMOID_ROUTED_LAYER = {
    **MEGATRON_LAYER,
    **MEGATRON_EXPERTS,
    **megatron_shared_experts("mlp.shared_experts"),
    "mlp.router.expert_bias": ModuleSource(("mlp.gate.e_score_correction_bias",)),
}
_DEEPSEEK_LAYER = _SIGMOID_ROUTED_LAYER | {
    "self_attention.linear_q_proj": ModuleSource(("self_attn.q_proj",), 0),
    "self_attention.linear_q_down_proj": ModuleSource(("self_attn.q_a_proj",)),
    "self_attention.q_layernorm": ModuleSource(("self_attn.q_a_layernorm",)),
    "self_attention.linear_q_up_proj": ModuleSource(("self_attn.q_b_proj",), 0),
    "self_attention.linear_kv_down_proj": ModuleSource(("self_attn.kv_a_proj_with_mqa",)),
    "self_attention.kv_layernorm": ModuleSource(("self_attn.kv_a_layernorm",)),
    "self_attention.linear_kv_up_proj": ModuleSource(("self_attn.kv_b_proj",), 0),
}


def _gpt_oss_settings(config: Any) -> dict[str, Any]:
    return {
        "num_moe_experts": config.num_local_experts,
        "moe_ffn_hidden_size": config.intermediate_size,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_layer_freq": [1] * config.num_hidden_layers,
    }


def _sigmoid_routed_settings(config: Any) -> dict[str, Any]:
    """Return the settings of DeepSeek-V3's experts, which GLM-4 MoE has too."""
    return {
        "num_moe_experts": config.n_routed_experts,
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_shared_expert_intermediate_size": config.n_shared_experts * config.moe_intermediate_size or None,
        "moe_layer_freq": [int(layer >= config.first_k_dense_replace) for layer in range(config.num_hidden_layers)],
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_score_function": "sigmoid",
        "moe_router_dtype": "fp32",
        "moe_router_num_groups": config.n_group,
        "moe_router_group_topk": config.topk_group,
        "moe_router_topk_scaling_factor": config.routed_scaling_factor,
    }


def _glm4_moe_settings(config: Any) -> dict[str, Any]:
    return _sigmoid_routed_settings(config) | {"qk_layernorm": config.use_qk_norm}


FAMILIES = [
    Family(
        "gpt-oss",
        ("gpt_oss",),
        attention=PlainAttention(sinks="sinks", repeats_angles=False),
        blocks={"GptOssAttention": ATTENTION | {"sinks": OUTPUTS}},
        megatron=MegatronMapping(_GPT_OSS_LAYER, _gpt_oss_settings),
    ),
    Family(
        "DeepSeek-V3",
        ("deepseek_v3",),
        attention=None,
        blocks={"DeepseekV3Attention": _LATENT_ATTENTION},
        megatron=MegatronMapping(_DEEPSEEK_LAYER, _sigmoid_routed_settings, has_latent_attention=True),
        engine_settings=lambda config: {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    ),
    Family(
        "GLM-4 MoE",
        ("glm4_moe",),
        megatron=MegatronMapping(_SIGMOID_ROUTED_LAYER | MEGATRON_HEAD_NORMS, _glm4_moe_settings),
    ),
]
