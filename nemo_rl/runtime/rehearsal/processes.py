"""How the processes of the shrunken runs start: their environment variables and, on a CPU, their shared imports."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest.mock import patch

from nemo_rl.config.logger import is_debugging
from nemo_rl.cpu_kernels import vllm_settings
from nemo_rl.distributed.fork_server import forking_workers
from nemo_rl.models.generation.vllm import settings as vllm
from nemo_rl.runtime.rehearsal.changes import trained_models
from nemo_rl.runtime.rehearsal.job import Job
from nemo_rl.runtime.rehearsal.layouts import SmallLayout

_MEGATRON_ON_CPU = "nemo_rl.cpu_kernels.megatron"
_TRAINER_MODULES = (
    "nemo_rl.models.policy.worker",
    "nemo_rl.models.policy.dtensor.backend",
    "nemo_rl.models.generation.worker",
)
_VLLM_MODULES = (
    "vllm.entrypoints.llm",
    "vllm.v1.engine.core",
    "nemo_rl.models.generation.vllm.executor",
    "nemo_rl.models.generation.vllm.lora",
    "nemo_rl.models.generation.vllm.transfer",
    "nemo_rl.cpu_kernels.vllm",
)


@contextmanager
def shrunken_processes(job: Job, layouts: Sequence[SmallLayout], *, on_gpus: bool) -> Iterator[None]:
    """Prepare this process, and the workers that it starts in the block, for the runs in these layouts."""
    if on_gpus:
        # Triton and cuDNN would otherwise round to TF32.
        with patch.dict(os.environ, TRITON_F32_DEFAULT="ieee", NVIDIA_TF32_OVERRIDE="0"):
            yield
        return

    # vLLM and Megatron have much to warn of on a CPU, and none of it is about the job.
    variables = {} if is_debugging() else {"VLLM_LOGGING_LEVEL": "ERROR", "PYTHONWARNINGS": "ignore"}
    modules = list(_TRAINER_MODULES)
    if job.plan.engine and job.plan.engine.backend == "vllm":
        variables |= vllm_settings.ENVIRONMENT | vllm.ENVIRONMENT
        modules += _VLLM_MODULES
    needs_ray = job.plan.needs_processes or any(sum(layout.workers.values()) > 1 for layout in layouts)
    with patch.dict(os.environ, variables), ExitStack() as stack:
        if any(model.megatron_cfg.enabled for model in trained_models(job.config).values()):
            import_module(_MEGATRON_ON_CPU)  # not as one of the job's plugins, which each reward would import too
            modules += [_MEGATRON_ON_CPU, "nemo_rl.models.policy.megatron.backend"]
        if sys.platform == "linux" and needs_ray:
            stack.enter_context(forking_workers(modules))
        yield
