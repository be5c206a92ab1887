"""TRL's side of the benchmark. `grpo.py` runs it."""

import os
import tempfile
import time
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Read at import. It covers TRL's own telemetry too.

import trl_settings
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import LEARNING_RATE, MODEL, Step, Workload, hash_reward, run_side

MICRO_BATCH = {"math": 2, "few-shot": 1}  # the fastest of those tried on two cores


class Recorder(TrainerCallback):
    """Times each step, from before generation to after the update, and counts the tokens it rewards."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.start = 0.0
        self.tokens = 0

    def reward(self, completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.tokens = sum(map(len, completion_ids))
        return [hash_reward(messages[-1]["content"]) for messages in completions]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps.append(Step(time.perf_counter() - self.start, self.tokens))


def run(workload: Workload, steps: int, precision: str, compiled: bool) -> list[Step]:
    """Run steps of TRL's GRPOTrainer."""
    recorder = Recorder()
    micro_batch = workload.micro_batch_size or MICRO_BATCH[workload.name]
    with tempfile.TemporaryDirectory() as output_dir:
        config = GRPOConfig(
            **trl_settings.training(steps, LEARNING_RATE, precision, output_dir),
            **trl_settings.GRPO_ON_A_CPU[precision],
            use_cpu=True,
            torch_compile=compiled,
            num_generations=workload.responses_per_prompt,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=workload.responses_per_step // micro_batch,
            max_completion_length=workload.max_new_tokens,
            shuffle_dataset=False,
        )
        dataset = Dataset.from_dict({"prompt": workload.prompts(steps)})
        GRPOTrainer(MODEL, recorder.reward, args=config, train_dataset=dataset, callbacks=[recorder]).train()
    return recorder.steps


if __name__ == "__main__":
    run_side(run)
