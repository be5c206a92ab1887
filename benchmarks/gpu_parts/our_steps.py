"""SFT and GRPO steps of nemo_rl, as a user runs them."""

import json
import math
from contextlib import suppress
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
import workloads

from gpu_parts.job import Job
from gpu_parts.stand_ins import cuda_stand_ins
from gpu_parts.steps import GRAD_NORM_TOLERANCE, check_first_sft_step, report_steps
from gpu_parts.workload import Workload, grpo_workload, long_group_workload, make_rows, model_folders, sft_workload
from nemo_rl import load_config, train
from nemo_rl.runtime.lifecycle.saving import Saver

MOST_LOGPROB_ERROR = 0.05  # between the engine and the trainer, in bf16


class _StepsAreDone(BaseException):
    """Ends a run in place of its last save, which would write 17 GiB."""


def sft(job: Job, megatron: bool = False) -> None:
    if job.rehearse and megatron:
        job.not_exercised("Megatron's CUDA calls and compiled functions, and NCCL. A plugin pointed it at the CPU")
        import nemo_rl.cpu_kernels.megatron  # noqa: F401
    elif job.rehearse:
        job.not_exercised("any run's CUDA kernels, memory and MFU, here and in the other parts that train")
    workload = sft_workload(job)
    overrides = [f"sft.global_batch_size={workload.rows_per_step}", f"policy.megatron_cfg.enabled={megatron}"]
    steps = _train(job, workload, overrides)
    library = "nemo_rl, Megatron" if megatron else "nemo_rl"
    report_steps(job, workload, library, _column(steps, "time/step"), _column(steps, "train/tokens"))
    _report_last_step(job, steps)
    check_first_sft_step(job, steps[0]["train/loss"], steps[0]["train/grad_norm"])


def sft_variant(job: Job, name: str, overrides: list[str], needs: str | None = None) -> None:
    """Run the SFT steps with other options. Unless they change the model, the first step must be the same."""
    if needs and not find_spec(needs):
        return job.not_exercised(f"{name}, because {needs} is not installed")
    if job.rehearse:
        torch.compiler.set_stance(force_backend="aot_eager")
    workload = sft_workload(job)
    steps = _train(job, workload, [f"sft.global_batch_size={workload.rows_per_step}", *overrides])
    report_steps(job, workload, f"nemo_rl, {name}", _column(steps, "time/step"), _column(steps, "train/tokens"))
    if "policy.lora.load_in_4bit=true" not in overrides:
        check_first_sft_step(job, steps[0]["train/loss"], steps[0]["train/grad_norm"])


def long_group(job: Job) -> None:
    """Take the same GRPO steps with one response in each micro-batch, and with a whole group."""
    workload = long_group_workload(job)
    norms = []
    for size in (1, workload.responses):
        steps = _grpo_steps(job, workload, [f"grpo.micro_batch_size={size}"], f"{job.part}-{size}")
        figures = {key: steps[-1][key] for key in ("time/step", "time/train", "train/logprob_error")}
        job.report(f"micro-batches of {size}", figures, figures["train/logprob_error"] < MOST_LOGPROB_ERROR)
        norms.append(steps[0]["train/grad_norm"])
    ok = math.isclose(*norms, rel_tol=GRAD_NORM_TOLERANCE)
    job.report("the first step's gradient norm", {"with a kept prompt": norms[0], "whole": norms[1]}, ok)


def _grpo_steps(job: Job, workload: Workload, more: list[str], name: str) -> list[dict[str, Any]]:
    overrides = [
        "generation.backend=builtin",
        f"generation.max_new_tokens={workload.new_tokens}",
        f"grpo.num_prompts_per_step={workload.rows_per_step}",
        f"grpo.num_generations_per_prompt={workload.responses}",
        f"grpo.env.reward={workloads.__file__}:hash_reward",
    ]
    return _train(job, workload, [*overrides, *more, f"logger.log_dir={job.scratch / name}"])


def grpo(job: Job) -> None:
    workload = grpo_workload(job)
    steps = _grpo_steps(job, workload, [], job.part)
    report_steps(job, workload, "nemo_rl", _column(steps, "time/step"), _column(steps, "train/trained_tokens"))
    _report_last_step(job, steps)
    errors = _column(steps, "train/logprob_error")
    ok = all(error < MOST_LOGPROB_ERROR for error in errors)
    job.report("the engine's log-probs against the trainer's", {"error": max(errors)}, ok)


def _train(job: Job, workload: Workload, overrides: list[str]) -> list[dict[str, Any]]:
    """Run the workload, and return each step's metrics."""
    model, tokenizer = model_folders(job)
    data = job.scratch / f"{job.part}.jsonl"
    rows = [{"messages": row["prompt"] + row.get("completion", [])} for row in make_rows(job, workload)]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = [
        f"policy.model_name={model}",
        f"policy.tokenizer_name={tokenizer}",
        "policy.precision=bf16",
        f"cluster.gpus_per_node={0 if job.rehearse else 1}",
        f"data.dataset_name={data}",
        "data.shuffle=false",
        f"{workload.algorithm}.learning_rate={workloads.LEARNING_RATE:.1e}",
        f"logger.log_dir={job.scratch / job.part}",
    ]
    config = load_config(workload.algorithm, overrides=[*common, *overrides])
    with cuda_stand_ins(job), patch.object(Saver, "save", side_effect=_StepsAreDone), suppress(_StepsAreDone):
        train(config)
    return [json.loads(line) for line in (config.log_dir / "metrics.jsonl").read_text().splitlines()]


def _column(steps: list[dict[str, Any]], key: str) -> list[Any]:
    return [step[key] for step in steps]


def _report_last_step(job: Job, steps: list[dict[str, Any]]) -> None:
    logged = {key: value for key, value in steps[-1].items() if key.startswith(("time/", "perf/mfu", "gpu/util"))}
    job.report("the last step, as the run logged it", logged)
