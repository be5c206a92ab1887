"""The Qwen families."""

from typing import Any

from nemo_rl.models.families.family import (
    INPUTS,
    OUTPUTS,
    Family,
    LanguageModel,
    MegatronMapping,
    ModuleSource,
    PlainAttention,
    RecurrentLayer,
    Split,
)
from nemo_rl.models.families.llama import (
    FUSED_ATTENTION,
    FUSED_LAYERS,
    MEGATRON_EXPERTS,
    MEGATRON_HEAD_NORMS,
    MEGATRON_LAYER,
    megatron_shared_experts,
)


def _delta_net_channels(config: Any) -> list[int]:
    """Return the widths of the queries, keys and values, which one projection and one convolution cover."""
    key_width = config.linear_num_key_heads * config.linear_key_head_dim
    return [key_width, key_width, config.linear_num_value_heads * config.linear_value_head_dim]


_QWEN3_LAYER = MEGATRON_LAYER | MEGATRON_HEAD_NORMS
_QWEN3_MOE_LAYER = _QWEN3_LAYER | MEGATRON_EXPERTS
_DELTA_NET_INPUTS = tuple(f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a"))
_QWEN3_5_LAYER = _QWEN3_LAYER | {
    "self_attention.linear_qkv": MEGATRON_LAYER["self_attention.linear_qkv"]._replace(has_gates=True),
    "self_attention.in_proj": ModuleSource(_DELTA_NET_INPUTS, 0, parts=_delta_net_channels),
    "self_attention.conv1d": ModuleSource(("linear_attn.conv1d",), 0, parts=_delta_net_channels),
    "self_attention.dt_bias": ModuleSource(("linear_attn.dt_bias",), 0),
    "self_attention.A_log": ModuleSource(("linear_attn.A_log",), 0),
    "self_attention.norm": ModuleSource(("linear_attn.norm",)),
    "self_attention.out_proj": ModuleSource(("linear_attn.out_proj",), 1),
}
_QWEN3_5_MOE_LAYER = {
    **_QWEN3_5_LAYER,
    **MEGATRON_EXPERTS,
    **megatron_shared_experts("mlp.shared_expert"),
    "mlp.shared_experts.gate": ModuleSource(("mlp.shared_expert_gate",)),
}
_QWEN3_5_SETTINGS = {"qk_layernorm": True, "attention_output_gate": True, "layernorm_zero_centered_gamma": True}


def _qwen3_5_moe_settings(config: Any) -> dict[str, Any]:
    return _QWEN3_5_SETTINGS | {
        "num_moe_experts": config.num_experts,
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_shared_expert_intermediate_size": config.shared_expert_intermediate_size,
        "moe_layer_freq": [1] * config.num_hidden_layers,
    }


def _qwen3_moe_settings(config: Any) -> dict[str, Any]:
    layers = range(config.num_hidden_layers)
    return {
        "qk_layernorm": True,
        "num_moe_experts": config.num_experts,
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_pre_softmax": not config.norm_topk_prob,
        "moe_layer_freq": [
            int(layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0)
            for layer in layers
        ],
    }


_QUERIES_KEYS_VALUES = Split(0, lambda block: [block.key_dim, block.key_dim, block.value_dim])
_DELTA_RULE = {"conv1d": _QUERIES_KEYS_VALUES, "dt_bias": OUTPUTS, "A_log": OUTPUTS, "out_proj": INPUTS}
_DELTA_NET = _DELTA_RULE | {
    "in_proj_qkv": _QUERIES_KEYS_VALUES,
    "in_proj_z": OUTPUTS,
    "in_proj_b": OUTPUTS,
    "in_proj_a": OUTPUTS,
}
_INTERLEAVED_DELTA_NET = _DELTA_RULE | {"in_proj_qkvz": OUTPUTS, "in_proj_ba": OUTPUTS}
_HEADS = ("linear_num_value_heads", "linear_num_key_heads")

FAMILIES = [
    Family(
        "Qwen2",
        ("qwen2",),
        megatron=MegatronMapping(MEGATRON_LAYER, lambda config: {}),
        fused_lora=FUSED_LAYERS,
        liger=True,
    ),
    Family(
        "Qwen2-VL",
        ("qwen2_vl", "qwen2_vl_text"),
        image_encoder="model.visual",
        images_by_default=True,
        language_model=LanguageModel("qwen2"),
    ),
    Family(
        "Qwen2.5-VL",
        ("qwen2_5_vl", "qwen2_5_vl_text"),
        image_encoder="model.visual",
        images_by_default=True,
        language_model=LanguageModel("qwen2"),
    ),
    Family(
        "Qwen3",
        ("qwen3",),
        megatron=MegatronMapping(_QWEN3_LAYER, lambda config: {"qk_layernorm": True}),
        fused_lora=FUSED_LAYERS,
        liger=True,
    ),
    Family(
        "Qwen3-MoE",
        ("qwen3_moe",),
        megatron=MegatronMapping(_QWEN3_MOE_LAYER, _qwen3_moe_settings),
        fused_lora=FUSED_ATTENTION,
        liger=True,
    ),
    Family(
        "Qwen3-VL",
        ("qwen3_vl", "qwen3_vl_text"),
        image_encoder="model.visual",
        language_model=LanguageModel("qwen3"),
    ),
    Family(
        "Qwen3-VL-MoE",
        ("qwen3_vl_moe", "qwen3_vl_moe_text"),
        image_encoder="model.visual",
        language_model=LanguageModel("qwen3_moe", {"norm_topk_prob": True}),
        stores_experts_transposed=True,
        engine_settings=lambda config: {"norm_topk_prob": True},
    ),
    Family(
        "Qwen3-Next",
        ("qwen3_next",),
        recurrent_layer=RecurrentLayer("Qwen3NextGatedDeltaNet", "interleaved_gated_delta_net", *_HEADS),
        attention=PlainAttention(has_output_gate=True),
        norm_offset=1.0,
        blocks={"Qwen3NextGatedDeltaNet": _INTERLEAVED_DELTA_NET},
    ),
    Family(
        "Qwen3.5",
        ("qwen3_5", "qwen3_5_text"),
        recurrent_layer=RecurrentLayer("Qwen3_5GatedDeltaNet", "gated_delta_net", *_HEADS),
        attention=PlainAttention(has_output_gate=True),
        norm_offset=1.0,
        blocks={"Qwen3_5GatedDeltaNet": _DELTA_NET},
        megatron=MegatronMapping(_QWEN3_5_LAYER, lambda config: _QWEN3_5_SETTINGS),
        image_encoder="model.visual",
    ),
    Family(
        "Qwen3.5-MoE",
        ("qwen3_5_moe", "qwen3_5_moe_text"),
        recurrent_layer=RecurrentLayer("Qwen3_5MoeGatedDeltaNet", "gated_delta_net", *_HEADS),
        attention=PlainAttention(has_output_gate=True),
        norm_offset=1.0,
        blocks={"Qwen3_5MoeGatedDeltaNet": _DELTA_NET},
        megatron=MegatronMapping(_QWEN3_5_MOE_LAYER, _qwen3_5_moe_settings),
        image_encoder="model.visual",
    ),
]
