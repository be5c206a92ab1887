"""Llama and the families that differ little from it. Others build on the tables here."""

from nemo_rl.models.families.family import INPUTS, OUTPUTS, Family, MegatronMapping, ModuleSource, Split

ATTENTION = {"q_proj": OUTPUTS, "k_proj": OUTPUTS, "v_proj": OUTPUTS, "o_proj": INPUTS}

FUSED_ATTENTION = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "o_proj": ("o_proj",)}
FUSED_LAYERS = FUSED_ATTENTION | {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

MEGATRON_LAYER = {
    "input_layernorm": ModuleSource(("input_layernorm",)),
    "self_attention.linear_qkv": ModuleSource(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), 0, True),
    "self_attention.linear_proj": ModuleSource(("self_attn.o_proj",), 1),
    "pre_mlp_layernorm": ModuleSource(("post_attention_layernorm",)),
    "mlp.linear_fc1": ModuleSource(("mlp.gate_proj", "mlp.up_proj"), 0),
    "mlp.linear_fc2": ModuleSource(("mlp.down_proj",), 1),
}

_LLAMA4_EXPERTS = {
    "experts.gate_up_proj": Split(2, lambda block: [block.experts.expert_dim] * 2),
    "experts.down_proj": Split(1),
    "shared_expert.gate_proj": OUTPUTS,
    "shared_expert.up_proj": OUTPUTS,
    "shared_expert.down_proj": INPUTS,
}

FAMILIES = [
    Family(
        "Llama",
        ("llama",),
        megatron=MegatronMapping(MEGATRON_LAYER, lambda config: {"add_bias_linear": config.mlp_bias}),
        fused_lora=FUSED_LAYERS,
        liger=True,
    ),
    Family(
        "Llama 4",
        ("llama4", "llama4_text"),
        blocks={"Llama4TextMoe": _LLAMA4_EXPERTS},
        sglang_needs_whole_model=True,
        vllm_generation_settings=("attn_temperature_tuning",),
    ),
    Family(
        "Mistral",
        ("mistral",),
        megatron=MegatronMapping(MEGATRON_LAYER, lambda config: {}),
        fused_lora=FUSED_LAYERS,
        liger=True,
    ),
    Family("SmolVLM", ("idefics3",), image_encoder="model.vision_model"),
]
