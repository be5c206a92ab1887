"""TRL's side of the benchmark. `grpo.py` runs it."""

import os
import tempfile
import time
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Read at import. It covers TRL's own telemetry too.

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import LEARNING_RATE, MODEL, Step, Workload, hash_reward, run_side

# The fastest of the settings tried in fp32 on two cores. The dynamic cache, eager attention, continuous batching and,
# on `math`, larger micro-batches were slower.
FASTEST: dict[str, dict[str, Any]] = {
    "math": {"per_device_train_batch_size": 2, "cache_implementation": "static"},
    "few-shot": {"per_device_train_batch_size": 1, "cache_implementation": "static"},
}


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


def run(workload: Workload, steps: int, precision: str) -> list[Step]:
    """Run steps of TRL's GRPOTrainer."""
    tuned = FASTEST[workload.name]
    recorder = Recorder()
    with tempfile.TemporaryDirectory() as output_dir:
        config = GRPOConfig(
            # The workload.
            max_steps=steps,
            num_generations=workload.responses_per_prompt,
            gradient_accumulation_steps=workload.responses_per_step // tuned["per_device_train_batch_size"],
            max_completion_length=workload.max_new_tokens,
            shuffle_dataset=False,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            beta=0.0,
            loss_type="dapo",  # The mean over all response tokens of the step.
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            # Speed. In bf16 the weights are bf16 too, which spares TRL the casts of mixed precision.
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": {"fp32": "float32", "bf16": "bfloat16"}[precision]},
            activation_checkpointing=False,
            optim="adamw_torch_fused",
            **tuned,
            # No output.
            output_dir=output_dir,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        dataset = Dataset.from_dict({"prompt": workload.prompts(steps)})
        GRPOTrainer(MODEL, recorder.reward, args=config, train_dataset=dataset, callbacks=[recorder]).train()
    return recorder.steps


if __name__ == "__main__":
    run_side(run)
