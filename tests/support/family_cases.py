"""A tiny random checkpoint of each listed family, in the form in which the family is published.

Windows, chunks and caps are small enough to matter, and there are more heads than key heads wherever there can be.
"""

import copy
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import BOS, EOS, VOCAB, tiny_tokenizer

_TEXT = dict(
    vocab_size=VOCAB,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    max_position_embeddings=256,
    initializer_range=0.05,
    bos_token_id=BOS,
    eos_token_id=EOS,
    pad_token_id=EOS,
)
_WITHOUT_HEAD_SIZE = {name: value for name, value in _TEXT.items() if name != "head_dim"}
_SLIDING = dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"])
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
_ROUTED = dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, n_group=2, topk_group=1)
_DELTA_NET = dict(
    layer_types=["linear_attention", "full_attention"],
    linear_key_head_dim=32,
    linear_value_head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
_MROPE = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5, mrope_section=[4, 2, 2])
_QWEN3_5 = _TEXT | _DELTA_NET | dict(rope_parameters=_MROPE | dict(mrope_interleaved=True))
_QWEN_VISION = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=64, patch_size=2)
_VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=4)
_WHOLE_MROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[6, 5, 5], mrope_interleaved=True)
_QWEN3_VL = _TEXT | dict(rope_parameters=_WHOLE_MROPE)
_DEEPSTACK = _QWEN_VISION | dict(depth=2, deepstack_visual_indexes=[0, 1], num_position_embeddings=16)
_YARN = dict(rope_type="yarn", rope_theta=1e4, factor=16.0, original_max_position_embeddings=16)
_MINISTRAL3 = _TEXT | dict(rope_parameters=_YARN | dict(llama_4_scaling_beta=0.5, mscale=1.0, mscale_all_dim=1.0))
_LFM2 = _WITHOUT_HEAD_SIZE | dict(hidden_size=128, layer_types=["conv", "full_attention"], conv_bias=True)

CONFIGS = {
    "llama": _TEXT | dict(tie_word_embeddings=True),
    "llama4": dict(
        text_config=_TEXT
        | dict(intermediate_size_mlp=96, num_local_experts=2, interleave_moe_layer_step=2)
        | dict(no_rope_layers=[1, 0], attention_chunk_size=32, floor_scale=4),
        vision_config=_VISION
        | dict(image_size=8, vision_output_dim=16, projector_input_dim=16, projector_output_dim=16),
    ),
    "mistral": _TEXT | dict(sliding_window=5),
    "ministral3": _MINISTRAL3,
    "mistral3": dict(
        text_config=_MINISTRAL3 | dict(model_type="ministral3"),
        vision_config=_VISION | dict(model_type="pixtral", image_size=32),
        image_token_index=VOCAB - 1,
    ),
    "qwen2": _TEXT,
    "qwen3": _TEXT,
    "qwen3_moe": _TEXT | _EXPERTS,
    "qwen3_vl": dict(text_config=_QWEN3_VL, vision_config=_DEEPSTACK, tie_word_embeddings=True),
    # An expert's matrices are not square, since only their shape tells transformers that the files transpose them.
    "qwen3_vl_moe": dict(text_config=_QWEN3_VL | _EXPERTS | dict(moe_intermediate_size=48), vision_config=_DEEPSTACK),
    "qwen3_next": _TEXT | _EXPERTS | _DELTA_NET | dict(shared_expert_intermediate_size=32),
    "qwen3_5": dict(text_config=_QWEN3_5, vision_config=_QWEN_VISION),
    "qwen3_5_moe": dict(
        text_config=_QWEN3_5 | _EXPERTS | dict(shared_expert_intermediate_size=32), vision_config=_QWEN_VISION
    ),
    "gemma2": _TEXT | _SLIDING | dict(attn_logit_softcapping=0.5, final_logit_softcapping=2.0, query_pre_attn_scalar=4),
    "gemma3": dict(
        text_config=_TEXT | _SLIDING | dict(num_key_value_heads=1),
        vision_config=_VISION | dict(image_size=8),
        mm_tokens_per_image=4,
    ),
    "gemma4": dict(
        text_config=_TEXT
        | dict(num_hidden_layers=4, sliding_window=5, layer_types=_SLIDING["layer_types"] * 2, global_head_dim=64)
        | dict(vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=8, num_kv_shared_layers=2),
        vision_config=_VISION | dict(num_key_value_heads=2, head_dim=8, position_embedding_size=16),
    ),
    "nemotron_h": {name: value for name, value in _TEXT.items() if name != "num_hidden_layers"}
    | _ROUTED
    | dict(layers_block_type=["mamba", "moe", "attention", "mlp"], moe_shared_expert_intermediate_size=32)
    | dict(mamba_num_heads=4, mamba_head_dim=32, n_groups=2, ssm_state_size=16, chunk_size=16),
    "lfm2": _LFM2 | dict(block_auto_adjust_ff_dim=False, block_dim=128, conv_dim=128),
    "lfm2_moe": _LFM2 | _EXPERTS | dict(num_dense_layers=1),
    "gpt_oss": _TEXT | _SLIDING | dict(num_local_experts=4, num_experts_per_tok=2, max_position_embeddings=131072),
    "deepseek_v3": _WITHOUT_HEAD_SIZE
    | _ROUTED
    | dict(first_k_dense_replace=1, num_key_value_heads=4, scoring_func="sigmoid", topk_method="noaux_tc")
    | dict(q_lora_rank=16, kv_lora_rank=16, qk_rope_head_dim=32, qk_nope_head_dim=32, v_head_dim=32),
    "glm4_moe": _TEXT | _ROUTED | dict(first_k_dense_replace=1, use_qk_norm=True, attention_bias=True),
}

# How the tests show that each engine runs a family, by its `model_type`. "samples" means that the real engine samples
# on a CPU, and matches transformers after an update. None means that no test runs the family on that engine.
ON_VLLM = dict.fromkeys(CONFIGS, "samples")
ON_SGLANG = dict.fromkeys(CONFIGS) | dict.fromkeys(
    ["llama", "mistral3", "qwen3", "qwen3_moe", "qwen3_vl", "gemma3"], "samples"
)


def family_config(model_type, **changes):
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(CONFIGS[model_type] | changes))


def lower_gains(gemma4):
    """With gains of 1 in these norms, transformers' own gradients in fp32 are 6e-6 away from those in fp64."""
    for name, weight in gemma4.get_decoder().named_parameters():
        if re.search("(q_norm|post_.*norm).weight", name):
            weight.data *= 0.2


def _rewrite_as_published(folder, model_type):
    """Undo what today's transformers writes otherwise than the published files have it."""
    path = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name in list(tensors):
        if model_type == "qwen3_vl_moe" and ".experts." in name:
            tensors[name] = tensors[name].transpose(1, 2).contiguous()
        if model_type == "gemma3" and name.startswith("vision_tower.") and ".vision_model." not in name:
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)
    path.unlink()
    save_file(tensors, path, {"format": "pt"})


def save_family(folder, model_type, config=None, **changes):
    torch.manual_seed(0)
    config = config or family_config(model_type, **changes)
    has_towers = hasattr(config, "vision_config")
    auto_class = transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM
    model = auto_class.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # a slow decay, so that a state is felt chunks later
            tensor.uniform_(-4, 0)
        elif "conv" in name and tensor.dim() == 3:
            tensor.normal_(std=0.5)
        elif tensor.dim() == 1 or name.endswith("bias"):  # or a mix-up of norms or biases would go unnoticed
            tensor += 0.1 * torch.randn_like(tensor)
    if model_type == "gemma4":
        lower_gains(model)
    model.save_pretrained(folder)
    _rewrite_as_published(folder, model_type)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)
