"""The model families that Megatron can train, and how their configs and weight names map to Megatron's."""

from collections.abc import Callable
from typing import Any, NamedTuple


class ModuleSource(NamedTuple):
    """The transformers modules that one Megatron module is made of."""

    modules: tuple[str, ...]
    dim: int | None = None  # the dimension that tensor parallelism splits
    by_key_head: bool = False  # whether the modules' rows are interleaved, one key head with its queries at a time


class Family(NamedTuple):
    """How one `model_type` maps to Megatron."""

    layer: dict[str, ModuleSource]  # by the module's name within a Megatron layer
    settings: Callable[[Any], dict[str, Any]]  # the Megatron settings that are particular to this family


# The modules outside the decoder layers.
ENDS = {
    "embedding.word_embeddings": ModuleSource(("model.embed_tokens",), 0),
    "decoder.final_layernorm": ModuleSource(("model.norm",)),
    "output_layer": ModuleSource(("lm_head",), 0),
}
_LLAMA = {
    "input_layernorm": ModuleSource(("input_layernorm",)),
    "self_attention.linear_qkv": ModuleSource(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), 0, True),
    "self_attention.linear_proj": ModuleSource(("self_attn.o_proj",), 1),
    "pre_mlp_layernorm": ModuleSource(("post_attention_layernorm",)),
    "mlp.linear_fc1": ModuleSource(("mlp.gate_proj", "mlp.up_proj"), 0),
    "mlp.linear_fc2": ModuleSource(("mlp.down_proj",), 1),
}
_QWEN3 = _LLAMA | {
    "self_attention.q_layernorm": ModuleSource(("self_attn.q_norm",)),
    "self_attention.k_layernorm": ModuleSource(("self_attn.k_norm",)),
}
_QWEN3_MOE = _QWEN3 | {
    "mlp.router": ModuleSource(("mlp.gate",)),
    "mlp.experts.linear_fc1": ModuleSource(("mlp.experts.gate_up_proj",), 0),
    "mlp.experts.linear_fc2": ModuleSource(("mlp.experts.down_proj",), 1),
}


def _qwen3_moe(config: Any) -> dict[str, Any]:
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


FAMILIES = {
    "llama": Family(_LLAMA, lambda config: {"add_bias_linear": config.mlp_bias}),
    "mistral": Family(_LLAMA, lambda config: {}),
    "qwen2": Family(_LLAMA, lambda config: {"add_qkv_bias": True}),
    "qwen3": Family(_QWEN3, lambda config: {"qk_layernorm": True}),
    "qwen3_moe": Family(_QWEN3_MOE, _qwen3_moe),
}


def architecture(config: Any) -> dict[str, Any]:
    """Translate a transformers config into Megatron's settings. RoPE is left out, because we use transformers' own."""
    return {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "gated_linear_unit": True,
        "add_bias_linear": False,
    } | FAMILIES[config.model_type].settings(config)
