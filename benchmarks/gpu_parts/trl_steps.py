"""The same SFT and GRPO steps in TRL, with its weights in bf16, or in fp32 under autocast as nemo_rl keeps them."""

from itertools import pairwise
from typing import Any

import torch
import trl_settings
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from workloads import LEARNING_RATE, hash_reward

from gpu_parts.job import Job
from gpu_parts.steps import check_first_sft_step, report_steps
from gpu_parts.timing import now
from gpu_parts.workload import Workload, grpo_workload, make_rows, model_folders, sft_workload

# cuDNN's attention builds a plan for each new length, which a long run amortises and these few steps would not.
torch.backends.cuda.enable_cudnn_sdp(False)


class Clock(TrainerCallback):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._marks: list[float] = []

    @property
    def seconds(self) -> list[float]:
        return [end - start for start, end in pairwise(self._marks)]

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._marks.append(now(self._job))

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._marks.append(now(self._job))
        print(f"The step took {self.seconds[-1]:.2f} s.")


def sft(job: Job, weights: str) -> None:
    if job.rehearse and weights == "bf16":
        job.not_exercised("the Triton kernels that TRL takes on a GPU, here and in its other parts")
    workload, clock = sft_workload(job), Clock(job)
    # With fp32 weights, the activations of 16 of the longest rows would leave little of 80 GB.
    options = _options(job, workload, weights, micro_batch=16 if weights == "bf16" else 8)
    config = SFTConfig(**options, train_sampling_strategy="sequential")
    trainer = SFTTrainer(model_folders(job)[0], config, **_inputs(job, workload, clock))
    lengths, size = [len(row) for row in trainer.train_dataset["input_ids"]], workload.rows_per_step
    tokens = [sum(lengths[start : start + size]) for start in range(0, len(lengths), size)]
    trainer.train()
    report_steps(job, workload, f"TRL, {weights} weights", clock.seconds, tokens)
    first = trainer.state.log_history[0]
    check_first_sft_step(job, first["loss"], first["grad_norm"])


def grpo(job: Job, weights: str) -> None:
    workload, clock = grpo_workload(job), Clock(job)
    tokens: list[int] = []

    def reward(completions: list[Any], completion_ids: list[list[int]], **unused: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return [hash_reward(messages[-1]["content"]) for messages in completions]

    config = GRPOConfig(
        **_options(job, workload, weights, micro_batch=16),
        **trl_settings.GRPO,
        num_generations=workload.responses,
        max_completion_length=workload.new_tokens,
        shuffle_dataset=False,
    )
    GRPOTrainer(model_folders(job)[0], reward, config, **_inputs(job, workload, clock)).train()
    report_steps(job, workload, f"TRL, {weights} weights", clock.seconds, tokens)


def _options(job: Job, workload: Workload, weights: str, micro_batch: int) -> dict[str, Any]:
    samples = workload.rows_per_step * workload.responses
    micro_batch = min(micro_batch, samples // 2)
    return trl_settings.training(workload.steps, LEARNING_RATE, weights, job.scratch / job.part) | {
        "use_cpu": job.rehearse,
        "bf16": weights == "fp32",  # autocast
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": samples // micro_batch,
        "logging_strategy": "steps",
        "logging_steps": 1,
    }


def _inputs(job: Job, workload: Workload, clock: Clock) -> dict[str, Any]:
    return {
        "train_dataset": Dataset.from_list(make_rows(job, workload)),
        "processing_class": AutoTokenizer.from_pretrained(model_folders(job)[1]),
        "callbacks": [clock],
    }
