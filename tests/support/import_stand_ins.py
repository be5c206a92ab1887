"""Stand-ins for the models and the data of other libraries' recipes, for `benchmarks/imports.py --rehearse`.

A model has its published architecture and sizes, its family's chat template and no weights. The rows are GSM8K's, in
the recipe's columns.
"""

import os
import re
import sqlite3
from contextlib import closing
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
_VALIDATION_ROWS = 100
_GYM_AGENT = "single_step_tool_use_with_argument_comparison_agent"  # which needs no judge


class NoStandIn(Exception):
    """`MODELS` has no entry for a model."""


def _context(tokens: int, rope_theta: float) -> dict[str, Any]:
    return dict(max_position_embeddings=tokens, rope_parameters=dict(rope_type="default", rope_theta=rope_theta))


def _qwen2(*numbers: int, **more: Any) -> tuple:
    return "qwen2", sizes(*numbers) | _context(32768, 1e6) | more, "qwen2_5", None, "<|im_end|>"


def _qwen3(*numbers: int, **more: Any) -> tuple:
    model_type = "qwen3_moe" if "num_experts" in more else "qwen3"
    return model_type, sizes(*numbers, head_dim=128, **_context(40960, 1e6), **more), "qwen3", None, "<|im_end|>"


def _qwen3_5(*numbers: int, **more: Any) -> tuple:
    text = QWEN3_5["text_config"] | sizes(*numbers, max_position_embeddings=262144, **more)
    changes = dict(text_config=text, vision_config=dict(out_hidden_size=text["hidden_size"]))
    return "qwen3_5_moe" if "num_experts" in more else "qwen3_5", changes, "qwen3_5_think", None, "<|im_end|>"


def _llama(*numbers: int, template: str = "llama3_1", rope_factor: float = 8.0, **more: Any) -> tuple:
    rope = LLAMA3_ROPE | dict(original_max_position_embeddings=8192, factor=rope_factor)
    changes = sizes(*numbers, vocab_size=128256, rope_parameters=rope, max_position_embeddings=131072, **more)
    return "llama", changes, template, "<|begin_of_text|>", "<|eot_id|>"


def _gemma(model_type: str, template: str, **changes: Any) -> tuple:
    return model_type, changes, template, "<bos>", "<end_of_turn>"


def _deepseek(**changes: Any) -> tuple:
    changes |= dict(scoring_func="sigmoid", topk_method="noaux_tc")
    return "deepseek_v3", changes, "deepseekv3", "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"  # noqa: RUF001


def _nemotron(template: str, layers: str, expert_width: int, **changes: Any) -> tuple:
    changes |= dict(
        hybrid_override_pattern=layers,
        num_key_value_heads=2,
        intermediate_size=expert_width,
        moe_intermediate_size=expert_width,
        moe_shared_expert_intermediate_size=2 * expert_width,
        max_position_embeddings=262144,
    )
    return "nemotron_h", changes, template, None, "<|im_end|>"


_YARN = dict(rope_type="yarn", rope_theta=1e4, factor=40.0, mscale=1.0, mscale_all_dim=1.0)
_DEEPSEEK_V3 = dict(max_position_embeddings=163840, rope_parameters=_YARN | dict(original_max_position_embeddings=4096))
_MISTRAL_NEMO = sizes(40, 5120, 14336, 32, 8, head_dim=128, vocab_size=131072, sliding_window=None)
_NEMOTRON_NANO = dict(
    hidden_size=2688, mamba_num_heads=64, n_routed_experts=128, num_experts_per_tok=6, routed_scaling_factor=2.5
)
_NEMOTRON_SUPER = dict(n_routed_experts=512, num_experts_per_tok=22, moe_latent_size=1024, num_nextn_predict_layers=1)
_REWARD_HEAD = dict(architectures=["LlamaForSequenceClassification"], num_labels=1)

# By a pattern for the name, in lower case and with only its letters and digits. The first that matches counts. What an
# entry leaves out is transformers' default for its model type.
MODELS = {
    "qwen25math15b": _qwen2(28, 1536, 8960, 12, 2, **_TIED, **_context(4096, 1e4)),
    "qwen25math7b": _qwen2(28, 3584, 18944, 28, 4, vocab_size=152064, **_context(4096, 1e4)),
    "qwen25[a-z]*05b": _qwen2(24, 896, 4864, 14, 2, **_TIED),
    "qwen25[a-z]*15b": _qwen2(28, 1536, 8960, 12, 2, **_TIED),
    "qwen25[a-z]*3b": _qwen2(36, 2048, 11008, 16, 2, **_TIED),
    "qwen25[a-z]*7b": _qwen2(28, 3584, 18944, 28, 4, vocab_size=152064),
    "qwen25[a-z]*32b": _qwen2(64, 5120, 27648, 40, 8, vocab_size=152064),
    "qwen306b": _qwen3(28, 1024, 3072, 16, 8, **_TIED),
    "qwen317b": _qwen3(28, 2048, 6144, 16, 8, **_TIED),
    "qwen34b": _qwen3(36, 2560, 9728, 32, 8, **_TIED),
    "qwen38b": _qwen3(36, 4096, 12288, 32, 8),
    "qwen332b": _qwen3(64, 5120, 25600, 64, 8),
    "qwen3[a-z]*30b": _qwen3(48, 2048, 6144, 32, 4, num_experts=128, norm_topk_prob=True),
    "qwen3235b": _qwen3(94, 4096, 12288, 64, 4, num_experts=128, norm_topk_prob=True, moe_intermediate_size=1536),
    "qwen359b": _qwen3_5(32, 4096, 12288, 16, 4),
    "qwen3535b": _qwen3_5(40, 2048, 512, 16, 2, num_experts=256),
    "llama321b": _llama(16, 2048, 8192, 32, 8, template="llama3_2", rope_factor=32.0, **_TIED),
    "rewardllama318b": _llama(32, 4096, 14336, 32, 8, **_REWARD_HEAD),
    "llama318b": _llama(32, 4096, 14336, 32, 8),
    # The public data has no template of Mistral's.
    "mistralnemo": ("mistral", _MISTRAL_NEMO, "qwen2_5", None, "<|im_end|>"),
    "gemma117b": _gemma("gemma", "gemma"),
    "gemma31b": _gemma("gemma3_text", "gemma3", **sizes(26, 1152, 6912, 4, 1, vocab_size=262144, sliding_window=512)),
    "deepseekv3": _deepseek(**_DEEPSEEK_V3),
    "nemotron3super": _nemotron("nemotron_3_super", "MEMEMEM*EME" * 8, 2688, **_NEMOTRON_SUPER),
    "nemotron3nano30b": _nemotron("nemotron_3_nano", "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", 1856, **_NEMOTRON_NANO),
}
# These of Qwen's models have a chat template, but their end token is not the one that it ends a turn with.
_QWEN_BASE = re.compile(r"qwen3.*base|qwen25(?!.*instruct)")


def write_model(name: str, recipe: Path, folder: Path) -> Path:
    """Write the stand-in for a model. If its name says nothing, as a made-up path does, the recipe's own name may."""
    if Path(name).parent == folder:  # the recipe has taken it from another key, which names a stand-in already
        return Path(name)
    for text in (name, str(recipe)) if name.startswith("/mine/") else (name,):
        plain = re.sub(r"[^a-z\d]", "", text.lower())
        for pattern, (*model, end_token) in MODELS.items():
            if not re.search(pattern, plain):
                continue
            if _QWEN_BASE.search(plain):
                end_token = "<|endoftext|>"
            stand_in = folder / plain
            if not stand_in.exists():
                gpu_recipes.write_model(stand_in, _learned_tokens(), PUBLIC_DATA, *model, end_token)
            return stand_in
    raise NoStandIn(f"there is no stand-in for {name}")


def write_rows_for(config: RunConfig, folder: Path) -> list[str]:
    """Write rows with the columns that a config reads, and return the overrides that put them in its data's place."""
    rows = [_row(config, problem["question"], problem["answer"]) for problem in _problems()[:1200]]
    folder /= "data"
    folder.mkdir()
    training = write_rows(folder / "train.jsonl", rows[_VALIDATION_ROWS:])
    validation = write_rows(folder / "validation.jsonl", rows[:_VALIDATION_ROWS])
    if _reads_squad(config):
        return [f"data.dataset_name={folder}:train", f"data.val_dataset_name={folder}:validation"]
    overrides = ["data.subset=null", "data.dataset_class=null", "data.dataset_kwargs={}"]
    if _asks_for_sql(config):
        _write_database(folder / "spider/database/numbers/numbers.sqlite")
        overrides.append(f"{config.algorithm}.env.skyrl_gym.configs.text2sql.db_path={folder}")
    if config.generates and config.env.name == "nemo_gym":
        overrides.append(f"{config.algorithm}.env.nemo_gym.config.uv_venv_dir={folder}/venvs")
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
    if config.generates and config.env.name == "nemo_gym":
        row = {"agent_ref.name": _GYM_AGENT, "expected_action.type": "message", "expected_action.content": solution}
        return nested(row | {f"{prompt_key}.input": [say("user", question)]})
    if config.generates:
        row = {"data_source": "openai/gsm8k"}
        if _asks_for_sql(config):
            row |= {"data": "spider", "db_id": "numbers"}
            answer = f"SELECT {answer}"
        row |= {"reward_model.ground_truth": answer, "reward_spec.ground_truth": answer}
        row |= {"reward_spec.method": "rule", data.answer_key or "answer": answer}
        return nested(row | {prompt_key: [say("user", question)]})
    if config.algorithm != "sft":
        return nested(
            {prompt_key: question, data.chosen_key or "chosen": solution, data.rejected_key or "rejected": "No."}
        )
    if _reads_squad(config):
        context, _, last_sentence = question.rpartition(". ")
        return {"context": f"{context}.", "question": last_sentence, "answers": {"text": [answer]}}
    if data.response_key:
        return nested({prompt_key: question, data.response_key: solution})
    return nested({data.prompt_key or "messages": [say("user", question), say("assistant", solution)]})


def _reads_squad(config: RunConfig) -> bool:
    return str(config.data.dataset_class).endswith(":squad")


def _asks_for_sql(config: RunConfig) -> bool:
    return config.generates and config.env.skyrl_gym.id == "text2sql"


def _write_database(file: Path) -> None:
    file.parent.mkdir(parents=True)
    with closing(sqlite3.connect(file)) as database:
        database.execute("CREATE TABLE numbers (value INTEGER)")


@cache
def _problems() -> list[dict[str, str]]:
    return read_rows(PUBLIC_DATA / "gsm8k/train.jsonl")


@cache
def _learned_tokens() -> dict[str, Any]:
    return gpu_recipes.learn_tokens(_problems())
