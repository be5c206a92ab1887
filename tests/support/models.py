"""Tiny random models of real architectures, with a tokenizer of one token per character."""

import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors

SPECIAL = ["<bos>", "<eos>", "<user>", "<assistant>", "<system>", "<unk>"]
PIECES = [*SPECIAL, *string.digits, *string.ascii_lowercase, *" +?=.\x1b", "ab"]
BOS, EOS = 0, 1
VOCAB = 64
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

_COMMON = dict(
    vocab_size=VOCAB,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    max_position_embeddings=128,
    initializer_range=0.05,
)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
_SLIDING = dict(sliding_window=4, layer_types=["sliding_attention", "full_attention"])
FAMILIES = {
    "llama": _COMMON | dict(tie_word_embeddings=True),
    "qwen2": _COMMON | dict(tie_word_embeddings=False),
    "qwen3": _COMMON,
    "qwen3_moe": _COMMON | _EXPERTS,
    "gemma3_text": _COMMON | _SLIDING | dict(final_logit_softcapping=2.0, query_pre_attn_scalar=16),
    "gpt2": dict(vocab_size=VOCAB, n_embd=64, n_layer=2, n_head=2, n_positions=128),  # with its default dropout
    "mamba": dict(vocab_size=VOCAB, hidden_size=32, state_size=4, num_hidden_layers=2),  # which cannot be packed
    "qwen3_next": _COMMON
    | _EXPERTS
    | dict(
        layer_types=["linear_attention", "full_attention"],
        shared_expert_intermediate_size=32,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
    ),
}


def tiny_tokenizer():
    vocab = {piece: index for index, piece in enumerate(PIECES)}
    vocab |= {chr(0x3B1 + index): index for index in range(len(PIECES), VOCAB)}
    backend = Tokenizer(models.BPE(vocab, [("a", "b")], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(SPECIAL)
    # Like Llama's, it adds a BOS although the template has one, and it pads with the end token.
    backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", pad_token="<eos>", chat_template=TEMPLATE
    )


def save_tiny_model(folder, family="llama", seed=0, distinct=False, **changes):
    torch.manual_seed(seed)
    ids = dict(bos_token_id=BOS, eos_token_id=EOS, pad_token_id=None)
    config = transformers.AutoConfig.for_model(family, **FAMILIES.get(family, _COMMON) | ids | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if distinct:  # or a mix-up of norms or biases would go unnoticed
        for vector in (weight for weight in model.parameters() if weight.dim() == 1):
            vector.data += 0.1 * torch.randn_like(vector)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


# For these, `AutoModelForCausalLM` gives the whole model or nothing.
_WITHOUT_A_CAUSAL_CLASS = ("gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_vl", "qwen3_vl_moe")


def load_plain(folder):
    """The model as transformers runs it, for an independent result."""
    options = dict(dtype=torch.float32, attn_implementation="eager", use_kernels=False)
    config = transformers.AutoConfig.from_pretrained(folder) if Path(folder, "config.json").exists() else None
    if getattr(config, "model_type", None) not in _WITHOUT_A_CAUSAL_CLASS:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()
    return _OnText(transformers.AutoModelForImageTextToText.from_pretrained(folder, **options).eval())


class _OnText(torch.nn.Module):
    """A whole multimodal model that is given only text, with its weights named as those of a causal language model."""

    def __init__(self, whole):
        super().__init__()
        self.model = whole.get_decoder()
        self.lm_head = whole.lm_head
        self.config = whole.config.get_text_config()
        self.forward = whole.forward


@torch.no_grad()
def plain_logprobs(model, prompt, response, temperature=1.0):
    logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1)[range(len(response)), response]
