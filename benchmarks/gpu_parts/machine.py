"""What the figures were measured on."""

import os
import platform
from importlib import metadata

import torch

from gpu_parts.job import Job
from gpu_parts.timing import seconds_per_call

PACKAGES = ["torch", "triton", "transformers", "trl", "megatron-core", "transformer-engine", "liger-kernel", "ray"]


def describe(job: Job) -> None:
    job.report("software", {"Python": platform.python_version()} | {name: _version(name) for name in PACKAGES})
    if job.rehearse:
        job.not_exercised("the driver, and the GPU's name and memory")
    else:
        gpu = torch.cuda.get_device_properties(0)
        figures = {"GPU": gpu.name, "GiB": gpu.total_memory / 2**30, "CUDA": torch.version.cuda}
        job.report("hardware", figures | {"CPU cores": os.cpu_count()})

    size = 64 if job.rehearse else 8192
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=job.device)
    torch.mm(matrix, matrix)
    seconds = seconds_per_call(job, lambda: torch.mm(matrix, matrix))
    job.report("a large matrix product in bf16", {"TFLOP/s": 2 * size**3 / seconds / 1e12})


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"
