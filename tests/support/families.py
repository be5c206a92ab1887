"""Tiny random models whose files hold more than a causal language model, or hold it in another form."""

import json
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import BOS, EOS, FAMILIES, VOCAB, tiny_tokenizer

TOKENS = torch.tensor([[0, 2, 9, 10, 11, 1, 3, 12]])

_TEXT = FAMILIES["qwen3"] | dict(bos_token_id=BOS, eos_token_id=EOS, pad_token_id=EOS)
_LINEAR = {key: value for key, value in FAMILIES["qwen3_next"].items() if key.startswith(("linear", "layer_types"))}
_QWEN_ROPE = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5, mrope_section=[4, 2, 2])
_QWEN_TEXT = _TEXT | _LINEAR | dict(rope_parameters=_QWEN_ROPE)
_QWEN_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32)
_QWEN_VISION = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=64, patch_size=2)
_VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=4)
_SLIDING = dict(sliding_window=4, layer_types=["sliding_attention", "full_attention"])
MULTIMODAL = {
    "qwen3_5": dict(text_config=_QWEN_TEXT, vision_config=_QWEN_VISION),
    "qwen3_5_moe": dict(text_config=_QWEN_TEXT | _QWEN_EXPERTS, vision_config=_QWEN_VISION),
    "gemma3": dict(text_config=_TEXT | _SLIDING, vision_config=_VISION | dict(image_size=8), mm_tokens_per_image=4),
    "gemma4": dict(
        text_config=_TEXT | _SLIDING | dict(vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=8),
        vision_config=_VISION | dict(num_key_value_heads=2, head_dim=8, position_embedding_size=16),
    ),
    "llama4": dict(
        text_config=_TEXT | dict(intermediate_size_mlp=96, num_local_experts=2),
        vision_config=_VISION
        | dict(image_size=8, vision_output_dim=16, projector_input_dim=16, projector_output_dim=16),
    ),
}
_ROUTED = dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, n_group=1, topk_group=1)
_LATENT = dict(q_lora_rank=16, kv_lora_rank=16, qk_rope_head_dim=32, qk_nope_head_dim=8, v_head_dim=8)
WITH_MTP = {
    "glm4_moe": _ROUTED | dict(first_k_dense_replace=1),
    "deepseek_v3": _ROUTED | _LATENT | dict(first_k_dense_replace=1, num_key_value_heads=4),
}


def save_multimodal(folder, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(MULTIMODAL[family])))
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    return folder


def load_whole(folder):
    """Load a model with the class that its config names, which must use every tensor and lack none."""
    kind = getattr(transformers, config_of(folder)["architectures"][0])
    model, report = kind.from_pretrained(folder, dtype=torch.float32, use_kernels=False, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def config_of(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


def change_config(folder, name="config.json", **changes):
    Path(folder, name).write_text(json.dumps(config_of(folder, name) | changes))


def tensors_of(folder, name="model.safetensors"):
    return {key: tensor.clone() for key, tensor in load_file(Path(folder, name)).items()}


def change_tensors(folder, changes, name="model.safetensors"):
    """Add or replace tensors in a file, and remove those that are given as None."""
    tensors = {key: tensor for key, tensor in (tensors_of(folder, name) | changes).items() if tensor is not None}
    Path(folder, name).unlink()
    save_file(tensors, Path(folder, name), {"format": "pt"})


def save_adapter(model, folder, options):
    """Save an adapter in which everything trainable has moved, and return peft's model."""
    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, options)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.eval()


@torch.no_grad()
def assert_same_logits(actual, expected):
    logits = [model(input_ids=TOKENS, use_cache=False).logits for model in (actual, expected)]
    torch.testing.assert_close(*logits, atol=1e-5, rtol=1e-4)
