"""Stand-ins for what the GPU recipes take from the Hub, so that they can be rehearsed unchanged without it.

A folder wins over a Hub id, so `write_stand_ins` lays them out under those ids. Each model has its published sizes and
chat template, no weights, and a tokenizer that is as large as its own. The rows are public data of the same form.
"""

import copy
import json
import re
from pathlib import Path

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.runs import read_rows, say, write_rows

RECIPES = sorted((Path(__file__).parents[2] / "examples/configs").glob("*_[0-9]*B*.yaml"))


def sizes(layers, width, feed_forward, heads, key_heads, **more):
    return dict(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=feed_forward,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        **more,
    )


_QWEN2_5 = sizes(28, 1536, 8960, 12, 2, tie_word_embeddings=True)
_QWEN2_5_7B = sizes(28, 3584, 18944, 28, 4, vocab_size=152064)
_QWEN3_MOE = sizes(48, 2048, 6144, 32, 4, head_dim=128, num_experts=128, norm_topk_prob=True)
LLAMA3_ROPE = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
_LLAMA_70B = sizes(80, 8192, 28672, 64, 8, vocab_size=128256, max_position_embeddings=131072) | dict(
    rope_parameters=LLAMA3_ROPE | dict(original_max_position_embeddings=8192)
)
_QWEN3_5_ROPE = dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25)
QWEN3_5 = dict(
    text_config=dict(rope_parameters=_QWEN3_5_ROPE | dict(mrope_section=[11, 11, 10], mrope_interleaved=True)),
    vision_config=dict(out_hidden_size=4096),
)
_GPT_OSS = dict(num_hidden_layers=24, num_local_experts=32, quantization_config={"quant_method": "mxfp4"})

# Each model's type, its changes to transformers' default config, its template, and its first and last tokens.
MODELS = {
    "Qwen/Qwen2.5-1.5B": ("qwen2", _QWEN2_5, "qwen2_5", None, "<|endoftext|>"),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", _QWEN2_5, "qwen2_5", None, "<|im_end|>"),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", _QWEN2_5_7B, "qwen2_5", None, "<|im_end|>"),
    "Qwen/Qwen3-8B": ("qwen3", sizes(36, 4096, 12288, 32, 8), "qwen3", None, "<|im_end|>"),
    "Qwen/Qwen3-30B-A3B-Base": ("qwen3_moe", _QWEN3_MOE, "qwen3", None, "<|endoftext|>"),
    "Qwen/Qwen3.5-9B": ("qwen3_5", QWEN3_5, "qwen3_5_think", None, "<|im_end|>"),
    "meta-llama/Llama-3.1-70B": ("llama", _LLAMA_70B, "llama3_1", "<|begin_of_text|>", "<|end_of_text|>"),
    "meta-llama/Llama-3.1-70B-Instruct": ("llama", _LLAMA_70B, "llama3_1", "<|begin_of_text|>", "<|eot_id|>"),
    "openai/gpt-oss-20b": ("gpt_oss", _GPT_OSS, "gptoss", "<|startoftext|>", "<|return|>"),
}
_QWEN_PROCESSOR = dict(
    processor_class="Qwen3VLProcessor",
    image_processor_type="Qwen2VLImageProcessor",
    patch_size=16,
    merge_size=2,
    temporal_patch_size=2,
    size=dict(shortest_edge=65536, longest_edge=16777216),
)
_VISION_TOKENS = dict(
    image_token_id="<|image_pad|>",
    video_token_id="<|video_pad|>",
    vision_start_token_id="<|vision_start|>",
    vision_end_token_id="<|vision_end|>",
)
_PADDING_ROWS = 256  # of an embedding, past the ordinary tokens


def algorithm_of(recipe):
    return recipe.name.partition("_")[0]


def write_stand_ins(folder, public_data, recipes=RECIPES):
    """Write the data sets, and the models that these recipes name, under their ids in `folder`."""
    problems = read_rows(public_data / "gsm8k/train.jsonl")
    _write_data(folder, public_data, problems)
    learned = learn_tokens(problems)
    named = "\n".join(recipe.read_text() for recipe in recipes)
    for name in MODELS:
        if f": {name}\n" in named:
            write_model(folder / name, learned, public_data, *MODELS[name])


def learn_tokens(problems):
    """Return the vocabulary and the merges of a tokenizer that is trained on GSM8K's rows."""
    learned = Tokenizer(models.BPE())
    learned.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=8000, initial_alphabet=alphabet, show_progress=False)
    learned.train_from_iterator((row["question"] + row["answer"] for row in problems), trainer)
    return json.loads(learned.to_str())["model"]


def write_model(folder, learned, public_data, model_type, changes, template_name, bos, eos):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(changes))
    text = config.get_text_config()
    template = (public_data / f"templates/{template_name}.jinja").read_text()

    vocab = dict(learned["vocab"])
    vocab |= {f"Ġword{index}": index for index in range(len(vocab), text.vocab_size - _PADDING_ROWS)}
    backend = Tokenizer(models.BPE(vocab, [tuple(merge) for merge in learned["merges"]]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    base_end = "<|endoftext|>" if model_type.startswith("qwen") else None  # so a base model has its chat model's ids
    special = dict.fromkeys(filter(None, [base_end, bos, *re.findall(r"<\|\w+\|>", template), eos]))
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, chat_template=template
    )
    tokenizer.save_pretrained(folder)

    text.bos_token_id = tokenizer.bos_token_id
    text.eos_token_id = tokenizer.eos_token_id
    if text is not config:
        config.update({name: tokenizer.convert_tokens_to_ids(token) for name, token in _VISION_TOKENS.items()})
        (folder / "preprocessor_config.json").write_text(json.dumps(_QWEN_PROCESSOR))
    config.dtype = "bfloat16"
    config.save_pretrained(folder)


def _write_data(folder, public_data, problems):
    instructions = json.loads((public_data / "chat/alpaca.json").read_bytes())
    chats = [
        {"messages": [say("user", f"{row['instruction']}\n{row['input']}".strip()), say("assistant", row["output"])]}
        for row in instructions
    ]
    pairs = json.loads((public_data / "chat/preferences_sharegpt.json").read_bytes())
    splits = {
        "openai/gsm8k": {"train": problems, "test": read_rows(public_data / "gsm8k/test.jsonl")},
        "HuggingFaceH4/MATH-500": {"test": read_rows(public_data / "math/aime24.jsonl")},
        "HuggingFaceH4/ultrachat_200k": {"train_sft": chats[100:], "test_sft": chats[:100]},
        "HuggingFaceH4/ultrafeedback_binarized": {"train_prefs": pairs[50:], "test_prefs": pairs[:50]},
    }
    for name, rows_by_split in splits.items():
        (folder / name).mkdir(parents=True)
        for split, rows in rows_by_split.items():
            write_rows(folder / name / f"{split}.jsonl", rows)
        files = [{"split": split, "path": f"{split}.jsonl"} for split in rows_by_split]
        subsets = [{"config_name": "main" if name == "openai/gsm8k" else "default", "data_files": files}]
        (folder / name / "README.md").write_text(f"---\nconfigs: {json.dumps(subsets)}\n---\n")
