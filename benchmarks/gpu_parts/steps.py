"""The figures and the check of training steps, which are the same for nemo_rl and for TRL."""

import gc
import json
import math
from collections.abc import Sequence
from statistics import fmean, median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpu_parts.job import Job
from gpu_parts.report import SECONDS_PER_STEP
from gpu_parts.workload import Workload, load_plain_model, make_rows, model_config, model_folders, sft_workload
from nemo_rl.distributed.gpus import identify

PASSES = {"sft": 3, "grpo": 4}  # a backward pass counts as two forward ones, and sampling as one
LOSS_TOLERANCE, GRAD_NORM_TOLERANCE = 0.002, 0.03  # relative, for bf16


def report_steps(job: Job, workload: Workload, library: str, seconds: Sequence[float], tokens: Sequence[int]) -> None:
    """Report the steps after the first. `tokens` are those of whole rows in SFT, and of responses in GRPO."""
    if len(seconds) != workload.steps or len(tokens) != workload.steps:
        raise RuntimeError(f"expected {workload.steps} steps, and got the times {seconds} and the tokens {tokens}")
    seconds, tokens = seconds[1:], tokens[1:]
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(model_config(job)).num_parameters()
    tflops = PASSES[workload.algorithm] * 2 * parameters * fmean(tokens) / median(seconds) / 1e12
    figures = {
        "algorithm": workload.algorithm.upper(),
        "library": library,
        SECONDS_PER_STEP: median(seconds),
        "range": f"{min(seconds):.2f} to {max(seconds):.2f}",
        "tokens per step": fmean(tokens),
        "TFLOP/s": tflops,
        "peak GiB": torch.cuda.max_memory_allocated() / 2**30,
    }
    if peak := _peak_tflops(job):
        figures["MFU"] = f"{tflops / peak:.1%}"
    job.report("steps", figures)


def _peak_tflops(job: Job) -> float | None:
    if job.tflops or job.rehearse:
        return job.tflops
    known = identify(torch.cuda.get_device_name())
    return known.tflops if known else None


def check_first_sft_step(job: Job, loss: float, grad_norm: float) -> None:
    """Compare what a library logged for its first step with transformers in fp32, so that it timed the right work."""
    saved = job.scratch / "first_sft_step.json"
    if not saved.exists():
        gc.collect()  # the library's model
        saved.write_text(json.dumps(_plain_first_sft_step(job)))
    plain_loss, plain_grad_norm = json.loads(saved.read_text())
    has_loss = math.isclose(loss, plain_loss, rel_tol=LOSS_TOLERANCE)
    has_gradient = math.isclose(grad_norm, plain_grad_norm, rel_tol=GRAD_NORM_TOLERANCE)
    figures = {"loss": loss, "plain loss": plain_loss, "grad norm": grad_norm, "plain grad norm": plain_grad_norm}
    job.report("the first step against transformers in fp32", figures, has_loss and has_gradient)


def _plain_first_sft_step(job: Job) -> tuple[float, float]:
    workload, model = sft_workload(job), load_plain_model(job)
    tokenizer = AutoTokenizer.from_pretrained(model_folders(job)[1])
    total, trained = 0.0, 0
    for row in make_rows(job, workload)[: workload.rows_per_step]:
        prompt = tokenizer.encode(f"<user>{row['prompt'][0]['content']}<eos><assistant>")
        reply = tokenizer.encode(f"{row['completion'][0]['content']}<eos>")
        tokens = torch.tensor(prompt + reply, device=job.device)
        logits = model(tokens[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
        loss = torch.nn.functional.cross_entropy(logits, tokens[len(prompt) :], reduction="sum")
        loss.backward()
        total += loss.item()
        trained += len(reply)
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    return total / trained, norm.item() / trained
