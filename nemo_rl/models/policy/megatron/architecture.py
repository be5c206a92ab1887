"""What all of Megatron's families have in common. The rest is in each family's `MegatronMapping`."""

from typing import Any

from nemo_rl.models.families import family_of
from nemo_rl.models.families.family import MegatronMapping, ModuleSource

# The modules outside the decoder layers.
ENDS = {
    "embedding.word_embeddings": ModuleSource(("model.embed_tokens",), 0),
    "decoder.final_layernorm": ModuleSource(("model.norm",)),
    "output_layer": ModuleSource(("lm_head",), 0),
}


def is_on_megatron(config: Any) -> bool:
    """Return whether the Megatron backend trains this model's family."""
    return family_of(config).megatron is not None


def mapping_of(config: Any) -> MegatronMapping:
    mapping = family_of(config).megatron
    assert mapping, "the plan refuses any other family"
    return mapping


def needs_stacked_experts(original: Any) -> bool:
    """Return whether transformers' module of experts has more than Megatron's can hold: biases, or an adapter."""
    return {name for name, _ in original.named_parameters()} != {"gate_up_proj", "down_proj"}


def architecture(config: Any) -> dict[str, Any]:
    """Translate a transformers config into Megatron's settings. RoPE is left out, because we use transformers' own."""
    return {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": getattr(config, "intermediate_size", None) or config.moe_intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "gated_linear_unit": True,
        "add_bias_linear": False,
    } | mapping_of(config).settings(config)
