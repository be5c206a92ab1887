"""One run of the learning benchmark. `learning.py` runs it. Both sides take their settings from the quick start."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import trl_settings
from workloads import PRECISIONS

from nemo_rl import RunConfig, load_config
from nemo_rl.data import arithmetic
from nemo_rl.environments.math_reward import math_reward

QUICK_START = Path(__file__).parents[1] / "examples" / "configs" / "grpo_math.yaml"
SIDES = {"ours": "nemo_rl", "trl": "TRL"}
VALIDATE_EVERY = 4
TRL_MICRO_BATCH = 16


class Point(NamedTuple):
    step: int
    minutes: float  # of the steps so far, without start-up or validation
    accuracy: float


def ours(config: RunConfig) -> list[Point]:
    from nemo_rl import train

    points, seconds = [], 0.0
    for row in train(config).metrics:
        seconds += row.get("time/step", 0)
        if "val/accuracy" in row:
            points.append(Point(row["step"], seconds / 60, row["val/accuracy"]))
    return points


def theirs(config: RunConfig) -> list[Point]:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    rows = {
        split: [
            {"prompt": [{"role": "user", "content": r.values["question"]}], "answer": r.values["answer"]} for r in own
        ]
        for split, own in arithmetic.splits(arithmetic.NAME).items()
    }
    points: list[Point] = []

    class Recorder(TrainerCallback):
        seconds = 0.0

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.validate(0)

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            self.seconds += time.perf_counter() - self.start
            if state.global_step % VALIDATE_EVERY == 0 or state.global_step == state.max_steps:
                self.validate(state.global_step)

        def validate(self, step: int) -> None:
            points.append(Point(step, self.seconds / 60, greedy_accuracy(trainer, rows["test"], config)))
            print(points[-1], flush=True)

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        return [math_reward(said[-1]["content"], right) for said, right in zip(completions, answer, strict=True)]

    options, data = GRPOConfig(**trl_options(config)), Dataset.from_list(rows["train"])
    trainer = GRPOTrainer(config.policy.model_name, reward, args=options, train_dataset=data, callbacks=[Recorder()])
    trainer.train()
    return points


def trl_options(config: RunConfig) -> dict[str, Any]:
    grpo = config.grpo
    return {
        **trl_settings.training(grpo.max_num_steps, grpo.learning_rate, "fp32", config.logger.log_dir),
        **trl_settings.GRPO_ON_A_CPU[config.policy.precision],
        "use_cpu": True,
        # Autocast over fp32 weights, like ours: weights in bf16 would round most of an update away.
        "bf16": config.policy.precision == "bf16",
        "seed": config.seed,
        "num_generations": grpo.num_generations_per_prompt,
        "per_device_train_batch_size": TRL_MICRO_BATCH,
        "gradient_accumulation_steps": grpo.num_prompts_per_step * grpo.num_generations_per_prompt // TRL_MICRO_BATCH,
        "max_completion_length": config.generation.max_new_tokens,
        "weight_decay": grpo.weight_decay,
        "max_grad_norm": grpo.max_grad_norm,
    }


def greedy_accuracy(trainer: Any, rows: list[dict[str, Any]], config: RunConfig) -> float:
    import torch

    tokenizer, prompts = trainer.processing_class, [row["prompt"] for row in rows]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_tensors="pt")  # all as long
    with torch.autocast("cpu", torch.bfloat16, enabled=config.policy.precision == "bf16"):
        limit = config.generation.max_new_tokens
        output = trainer.model.generate(**inputs, max_new_tokens=limit, do_sample=False, use_cache=True)
    responses = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return sum(math_reward(text, row["answer"]) for text, row in zip(responses, rows, strict=True)) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", choices=SIDES, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--precision", choices=PRECISIONS, required=True)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        overrides = [
            f"seed={args.seed}",
            f"policy.precision={args.precision}",
            f"grpo.max_num_steps={args.steps}",
            f"grpo.val_period={VALIDATE_EVERY}",
            f"logger.log_dir={folder}",
            "checkpoint={export_final: false, save_optimizer: false}",
        ]
        config = load_config("grpo", QUICK_START, overrides)
        args.output.write_text(json.dumps((ours if args.side == "ours" else theirs)(config)))


if __name__ == "__main__":
    main()
