"""Stand-ins for the models and the data of other libraries' recipes, for `benchmarks/imports.py --rehearse`.

A model has its family's architecture, the sizes below and no weights. The rows are GSM8K's, in the recipe's columns.
"""

import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from nemo_rl.config.run import RunConfig
from nemo_rl.config.schema import nested
from tests.support import gpu_recipes
from tests.support.gpu_recipes import LLAMA3_ROPE, QWEN3_5, sizes
from tests.support.runs import read_rows, say, write_rows

PUBLIC_DATA = Path(os.environ["NEMO_RL_TEST_DATA"])
_TIED = dict(tie_word_embeddings=True)
_LONG = dict(max_position_embeddings=131072)


class NoStandIn(Exception):
    """`MODELS` has no entry for a model."""


def _qwen2(*numbers: int, **more: Any) -> tuple:
    return "qwen2", sizes(*numbers, **_LONG, **more), "qwen2_5", None, "<|im_end|>"


def _qwen3(*numbers: int, **more: Any) -> tuple:
    model_type = "qwen3_moe" if "num_experts" in more else "qwen3"
    return model_type, sizes(*numbers, head_dim=128, **_LONG, **more), "qwen3", None, "<|im_end|>"


def _qwen3_5(*numbers: int, **more: Any) -> tuple:
    text = QWEN3_5["text_config"] | sizes(*numbers, **_LONG, **more)
    changes = dict(text_config=text, vision_config=dict(out_hidden_size=text["hidden_size"]))
    return "qwen3_5_moe" if "num_experts" in more else "qwen3_5", changes, "qwen3_5_think", None, "<|im_end|>"


def _llama(*numbers: int, **more: Any) -> tuple:
    rope = LLAMA3_ROPE | dict(original_max_position_embeddings=8192)
    changes = sizes(*numbers, vocab_size=128256, rope_parameters=rope, **_LONG, **more)
    return "llama", changes, "llama3_1", "<|begin_of_text|>", "<|eot_id|>"


def _gemma3(*numbers: int, **more: Any) -> tuple:
    return "gemma3_text", sizes(*numbers, **more), "gemma3", "<bos>", "<end_of_turn>"


def _deepseek(**changes: Any) -> tuple:
    return "deepseek_v3", changes | dict(scoring_func="sigmoid", topk_method="noaux_tc"), "qwen2_5", None, "<|im_end|>"


def _nemotron(layers: list[str], **changes: Any) -> tuple:
    changes |= dict(layers_block_type=layers, **_LONG)
    return "nemotron_h", changes, "nemotron_3_nano", None, "<|im_end|>"


_HYBRID = ["mamba", "moe", "mamba", "moe", "mamba", "attention", "moe", "mamba"]
_MOONLIGHT = sizes(27, 2048, 11264, 16, 16, moe_intermediate_size=1408, vocab_size=163840, q_lora_rank=None) | dict(
    n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6, n_group=1, topk_group=1, first_k_dense_replace=1
)
# By a pattern for the name, in lower case and with only its letters and digits. The first that matches counts.
MODELS = {
    "qwen25[a-z]*05b": _qwen2(24, 896, 4864, 14, 2, **_TIED),
    "(qwen25[a-z]*|distillqwen|qwen)15b": _qwen2(28, 1536, 8960, 12, 2, **_TIED),
    "qwen25[a-z]*3b": _qwen2(36, 2048, 11008, 16, 2, **_TIED),
    "(qwen25?[a-z]*|distillqwen)7b": _qwen2(28, 3584, 18944, 28, 4, vocab_size=152064),
    "qwen25[a-z]*32b": _qwen2(64, 5120, 27648, 40, 8, vocab_size=152064),
    "qwen2572b": _qwen2(80, 8192, 29568, 64, 8, vocab_size=152064),
    "qwen306b": _qwen3(28, 1024, 3072, 16, 8, **_TIED),
    "qwen317b": _qwen3(28, 2048, 6144, 16, 8, **_TIED),
    "qwen34b": _qwen3(36, 2560, 9728, 32, 8, **_TIED),
    "qwen38b": _qwen3(36, 4096, 12288, 32, 8),
    "qwen332b": _qwen3(64, 5120, 25600, 64, 8),
    "qwen3[a-z]*30b": _qwen3(48, 2048, 6144, 32, 4, num_experts=128, norm_topk_prob=True),
    "qwen3235b": _qwen3(94, 4096, 12288, 64, 4, num_experts=128, norm_topk_prob=True, moe_intermediate_size=1536),
    "qwen3next": ("qwen3_next", _LONG, "qwen3_instruct_2507", None, "<|im_end|>"),
    "qwen3508b": _qwen3_5(24, 1024, 3584, 8, 2, linear_num_value_heads=16),
    "qwen352b": _qwen3_5(24, 2048, 6144, 8, 2, linear_num_value_heads=16),
    "qwen354b": _qwen3_5(32, 2560, 9216, 16, 4),
    "qwen359b": _qwen3_5(32, 4096, 12288, 16, 4),
    "qwen3[56]27b": _qwen3_5(64, 5120, 17408, 24, 4, linear_num_value_heads=48),
    "qwen3[56]35b": _qwen3_5(40, 2048, 512, 16, 2, num_experts=256),
    "qwen35122b": _qwen3_5(48, 3072, 1024, 32, 2, num_experts=256, linear_num_value_heads=64),
    "qwen35397b": _qwen3_5(60, 4096, 1024, 32, 2, num_experts=512, linear_num_value_heads=64),
    "llama321b": _llama(16, 2048, 8192, 32, 8, **_TIED),
    "llama31(tulu3)?8b": _llama(32, 4096, 14336, 32, 8),
    "llama3[13]70b": _llama(80, 8192, 28672, 64, 8),
    "mistralnemo": (
        "mistral",
        sizes(40, 5120, 14336, 32, 8, head_dim=128, sliding_window=None),
        "qwen2_5",
        None,
        "<|im_end|>",
    ),
    "gemma31b": _gemma3(26, 1152, 6912, 4, 1),
    "gemma327b": _gemma3(62, 5376, 21504, 32, 16, head_dim=128),
    "gemma4e2b": ("gemma4_text", {}, "gemma3", "<bos>", "<end_of_turn>"),
    "gptoss20b": gpu_recipes.MODELS["openai/gpt-oss-20b"],
    "moonlight": _deepseek(**_MOONLIGHT, max_position_embeddings=8192),
    "deepseekv3|dsv3": _deepseek(**_LONG),
    "nemotron3super": _nemotron(_HYBRID * 11, n_routed_experts=512, num_key_value_heads=2, moe_intermediate_size=2688),
    "nemotron.*30b": _nemotron(_HYBRID * 6, n_routed_experts=128, num_key_value_heads=2, moe_intermediate_size=1856),
    "nemotron.*nano": _nemotron(["mamba", "mlp", "mamba", "attention", "mlp", "mamba"] * 10),
}


def write_model(name: str, recipe: Path, folder: Path) -> Path:
    """Write the stand-in for a model. If its name says nothing, as a made-up path does, the recipe's own name may."""
    if Path(name).parent == folder:  # the recipe has taken it from another key, which names a stand-in already
        return Path(name)
    for text in (name, recipe.name) if name.startswith("/mine/") else (name,):
        plain = re.sub(r"[^a-z\d]", "", text.lower())
        for number, (pattern, model) in enumerate(MODELS.items()):
            if not re.search(pattern, plain):
                continue
            stand_in = folder / f"model_{number}"
            if not stand_in.exists():
                gpu_recipes.write_model(stand_in, _learned_tokens(), PUBLIC_DATA, *model)
            return stand_in
    raise NoStandIn(f"there is no stand-in for {name}")


def write_rows_for(config: RunConfig, folder: Path) -> list[str]:
    """Write rows with the columns that a config reads, and return the overrides that put them in its data's place."""
    rows = [_row(config, problem["question"], problem["answer"]) for problem in _problems()[:1200]]
    training = write_rows(folder / "train.jsonl", rows[100:])
    validation = write_rows(folder / "validation.jsonl", rows[:100])
    overrides = ["data.subset=null", "data.dataset_class=null", "data.dataset_kwargs={}"]
    if config.algorithm == "eval" and config.eval.dataset_name:
        return [*overrides, f"eval.dataset_name={validation}", "eval.dataset_key=null"]
    overrides += [f"data.dataset_name={training}", "data.dataset_key=train", "data.dataset_weights=null"]
    overrides += ["data.dataset_shares=null"]
    if isinstance(config.data.val_fraction, list):  # one file stands for all the sources
        overrides.append(f"data.val_fraction={max(config.data.val_fraction)}")
    if config.data.names_validation:
        overrides += [f"data.val_dataset_name={validation}", "data.val_dataset_key=null"]
    return overrides


def _row(config: RunConfig, question: str, solution: str) -> dict[str, Any]:
    data = config.data
    answer = solution.rpartition("#### ")[2].replace(",", "")
    prompt_key = data.prompt_key or "prompt"
    if config.generates:
        row = {"data_source": "openai/gsm8k", "reward_model.ground_truth": answer, "reward_spec.ground_truth": answer}
        row |= {"reward_spec.method": "rule", data.answer_key or "answer": answer}
        return nested(row | {prompt_key: [say("user", question)]})
    if config.algorithm != "sft":
        return nested(
            {prompt_key: question, data.chosen_key or "chosen": solution, data.rejected_key or "rejected": "No."}
        )
    if data.response_key:
        return nested({prompt_key: question, data.response_key: solution})
    return nested({data.prompt_key or "messages": [say("user", question), say("assistant", solution)]})


@cache
def _problems() -> list[dict[str, str]]:
    return read_rows(PUBLIC_DATA / "gsm8k/train.jsonl")


@cache
def _learned_tokens() -> dict[str, Any]:
    return gpu_recipes.learn_tokens(_problems())
