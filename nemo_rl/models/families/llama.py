"""Llama and the families that differ little from it. Others build on the tables here."""

from typing import Any

from torch import Tensor
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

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

MEGATRON_HEAD_NORMS = {
    "self_attention.q_layernorm": ModuleSource(("self_attn.q_norm",)),
    "self_attention.k_layernorm": ModuleSource(("self_attn.k_norm",)),
}
MEGATRON_EXPERTS = {
    "mlp.router": ModuleSource(("mlp.gate",)),
    "mlp.experts": ModuleSource(("mlp.experts",)),
    "mlp.experts.linear_fc1": ModuleSource(("mlp.experts.gate_up_proj",), 0),
    "mlp.experts.linear_fc2": ModuleSource(("mlp.experts.down_proj",), 1),
}

_LLAMA4_EXPERTS = {
    "experts.gate_up_proj": Split(2, lambda block: [block.experts.expert_dim] * 2),
    "experts.down_proj": Split(1),
    "shared_expert.gate_proj": OUTPUTS,
    "shared_expert.up_proj": OUTPUTS,
    "shared_expert.down_proj": INPUTS,
}


def megatron_shared_experts(path: str) -> dict[str, ModuleSource]:
    """Return the table's entries for the shared experts, which transformers has at `path` in a layer."""
    return {
        "mlp.shared_experts.linear_fc1": ModuleSource((f"{path}.gate_proj", f"{path}.up_proj"), 0),
        "mlp.shared_experts.linear_fc2": ModuleSource((f"{path}.down_proj",), 1),
    }


def _llama4_experts_one_by_one() -> list[WeightConverter]:
    """Return the rules for Llama 4's FP8 files, in which each expert has linear layers of its own."""
    return [
        WeightConverter(
            ["experts.*.gate_proj.weight", "experts.*.up_proj.weight"],
            "experts.gate_up_proj",
            [MergeModulelist(dim=0), Concatenate(dim=1), Transpose(1, 2)],
        ),
        WeightConverter("experts.*.down_proj.weight", "experts.down_proj", [MergeModulelist(dim=0), Transpose(1, 2)]),
    ]


def _ministral3_query_scale(config: Any, positions: Tensor) -> Tensor:
    rope = config.rope_parameters
    return 1 + rope["llama_4_scaling_beta"] * (positions // rope["original_max_position_embeddings"]).log1p()


def _ministral3_engine_settings(config: Any) -> dict[str, Any]:
    """Return the settings of the queries' scale where vLLM and SGLang look for them, which is not in the RoPE's."""
    rope = config.rope_parameters
    length = {"original_max_position_embeddings": rope["original_max_position_embeddings"]}
    return length | {"llama_4_scaling": length | {"beta": rope["llama_4_scaling_beta"]}}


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
        attention=None,
        blocks={"Llama4TextMoe": _LLAMA4_EXPERTS},
        sglang_needs_whole_model=True,
        vllm_generation_settings=("attn_temperature_tuning",),
        file_conversions=_llama4_experts_one_by_one,
    ),
    Family(
        "Mistral",
        ("mistral",),
        megatron=MegatronMapping(MEGATRON_LAYER, lambda config: {}),
        fused_lora=FUSED_LAYERS,
        liger=True,
    ),
    Family(
        "Ministral 3",
        ("ministral3",),
        attention=None,
        megatron=MegatronMapping(MEGATRON_LAYER, lambda config: {}, _ministral3_query_scale),
        engine_settings=_ministral3_engine_settings,
    ),
    Family("Mistral 3", ("mistral3",), image_encoder="model.vision_tower"),  # around Mistral or Ministral 3
    Family("SmolVLM", ("idefics3",), image_encoder="model.vision_model", images_by_default=True),
]
