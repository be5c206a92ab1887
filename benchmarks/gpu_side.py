"""One side of the GPU benchmark. `gpu.py` runs it."""

import argparse
import json
import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

import torch
import trl_settings
from workloads import LEARNING_RATE, hash_reward

ALGORITHMS = ("sft", "grpo")
SIDES = {"trl": "TRL, fp32 weights", "trl-bf16": "TRL, bf16 weights", "ours": "nemo_rl"}
ROWS_PER_STEP = {"sft": 64, "grpo": 16}
RESPONSES = 8
NEW_TOKENS = 256
TRL_MICRO_BATCH = 16  # about as many tokens as in one of ours
HAS_GPU = torch.cuda.is_available()  # a test runs both sides without one

Row = dict[str, list[dict[str, str]]]
Steps = tuple[list[float], list[int]]  # each one's seconds and tokens


def make_rows(algorithm: str, steps: int) -> list[Row]:
    """Within a step they go by length, so that TRL has little to pad."""
    rng, rows = random.Random(0), []

    def say(role: str, length: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(f"w{rng.randrange(100_000)}" for _ in range(length))}]

    for _ in range(steps):
        lengths = [(rng.randint(64, 192), rng.randint(128, 640)) for _ in range(ROWS_PER_STEP[algorithm])]
        for prompt, reply in sorted(lengths, key=sum):
            completion = {"completion": say("assistant", reply)} if algorithm == "sft" else {}
            rows.append({"prompt": say("user", prompt)} | completion)
    return rows


def ours(algorithm: str, steps: int, folder: Path, scratch: Path) -> Steps:
    from nemo_rl import load_config, train

    rows = [{"messages": row["prompt"] + row.get("completion", [])} for row in make_rows(algorithm, steps)]
    (scratch / "rows.json").write_text(json.dumps(rows))
    overrides = [
        f"policy.model_name={folder}/model",
        f"policy.tokenizer_name={folder}/tokenizer",
        "policy.precision=bf16",
        f"cluster.gpus_per_node={int(HAS_GPU)}",
        f"data.dataset_name={scratch}/rows.json",
        "data.shuffle=false",
        f"{algorithm}.learning_rate={LEARNING_RATE:.1e}",
        f"logger.log_dir={scratch}/run",
    ]
    if algorithm == "sft":
        overrides.append(f"sft.global_batch_size={ROWS_PER_STEP['sft']}")
    else:
        overrides += [
            "generation.backend=builtin",
            f"generation.max_new_tokens={NEW_TOKENS}",
            f"grpo.num_prompts_per_step={ROWS_PER_STEP['grpo']}",
            f"grpo.num_generations_per_prompt={RESPONSES}",
            f"grpo.env.reward={Path(__file__).with_name('workloads.py')}:hash_reward",
        ]
    # The last step's checkpoint is 17 GiB, and is not timed.
    with patch.multiple("nemo_rl.models.policy.policy.Policy", save=Mock(), saved=Mock(return_value={})):
        records = train(load_config(algorithm, overrides=overrides)).metrics
    counted = "train/tokens" if algorithm == "sft" else "train/trained_tokens"  # as TRL's side counts
    return [row["time/step"] for row in records], [row[counted] for row in records]


def theirs(algorithm: str, steps: int, folder: Path, scratch: Path, weights: str) -> Steps:
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback

    marks, tokens = [], []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if HAS_GPU:
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

        on_train_begin = on_step_end

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return [hash_reward(messages[-1]["content"]) for messages in completions]

    size, options = ROWS_PER_STEP[algorithm], trl_options(algorithm, steps, scratch, weights)
    common = {
        "train_dataset": Dataset.from_list(make_rows(algorithm, steps)),
        "processing_class": AutoTokenizer.from_pretrained(folder / "tokenizer"),
        "callbacks": [Clock()],
    }
    if algorithm == "sft":
        trainer = trl.SFTTrainer(f"{folder}/model", trl.SFTConfig(**options), **common)
        lengths = [len(row) for row in trainer.train_dataset["input_ids"]]
        tokens += [sum(lengths[start : start + size]) for start in range(0, len(lengths), size)]
    else:
        trainer = trl.GRPOTrainer(f"{folder}/model", reward, trl.GRPOConfig(**options), **common)
    trainer.train()
    return [end - start for start, end in pairwise(marks)], tokens


def trl_options(algorithm: str, steps: int, scratch: Path, weights: str) -> dict[str, Any]:
    samples = ROWS_PER_STEP[algorithm] * (RESPONSES if algorithm == "grpo" else 1)
    options = trl_settings.training(steps, LEARNING_RATE, weights, scratch) | {
        "use_cpu": not HAS_GPU,
        "bf16": weights == "fp32",  # autocast
        "per_device_train_batch_size": TRL_MICRO_BATCH,
        "gradient_accumulation_steps": samples // TRL_MICRO_BATCH,
    }
    if algorithm == "sft":
        return options | {"train_sampling_strategy": "sequential"}
    sampling = {"num_generations": RESPONSES, "max_completion_length": NEW_TOKENS, "shuffle_dataset": False}
    return options | trl_settings.GRPO | sampling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="with the model and the tokenizer")
    parser.add_argument("--algorithm", choices=ALGORITHMS, required=True)
    parser.add_argument("--side", choices=SIDES, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        common = args.algorithm, args.steps, args.folder, Path(scratch)
        weights = "bf16" if args.side == "trl-bf16" else "fp32"
        seconds, tokens = ours(*common) if args.side == "ours" else theirs(*common, weights)
    result = {"seconds": seconds, "tokens": tokens, "peak_bytes": torch.cuda.max_memory_allocated()}
    args.output.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
