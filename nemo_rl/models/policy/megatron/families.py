"""The models that Megatron trains: how their configs and their weights' names translate."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Source(NamedTuple):
    """Which of transformers' modules one of Megatron's is made of."""

    modules: tuple[str, ...]
    dim: int | None = None  # that tensor parallelism splits
    by_key_head: bool = False  # the modules' rows alternate, a key head with its queries at a time


class Family(NamedTuple):
    layer: dict[str, Source]
    settings: Callable[[Any], dict[str, Any]]  # of Megatron's config, beyond those that all have


ENDS = {
    "embedding.word_embeddings": Source(("model.embed_tokens",), 0),
    "decoder.final_layernorm": Source(("model.norm",)),
    "output_layer": Source(("lm_head",), 0),
}
_LLAMA = {
    "input_layernorm": Source(("input_layernorm",)),
    "self_attention.linear_qkv": Source(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), 0, True),
    "self_attention.linear_proj": Source(("self_attn.o_proj",), 1),
    "pre_mlp_layernorm": Source(("post_attention_layernorm",)),
    "mlp.linear_fc1": Source(("mlp.gate_proj", "mlp.up_proj"), 0),
    "mlp.linear_fc2": Source(("mlp.down_proj",), 1),
}
_QWEN3 = _LLAMA | {
    "self_attention.q_layernorm": Source(("self_attn.q_norm",)),
    "self_attention.k_layernorm": Source(("self_attn.k_norm",)),
}
_QWEN3_MOE = _QWEN3 | {
    "mlp.router": Source(("mlp.gate",)),
    "mlp.experts.linear_fc1": Source(("mlp.experts.gate_up_proj",), 0),
    "mlp.experts.linear_fc2": Source(("mlp.experts.down_proj",), 1),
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
    """The settings of Megatron's config that make it this model. RoPE stays transformers' own."""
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
