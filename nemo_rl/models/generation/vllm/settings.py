"""What vLLM is told, and the checks that need no vLLM process."""

from importlib import metadata
from typing import Any

import torch

from nemo_rl.config.generation import VllmConfig
from nemo_rl.errors import UserError

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the actor is already a process of its own
    "VLLM_NO_USAGE_STATS": "1",
}

# Arguments on which the run's correctness rests.
FIXED: dict[str, Any] = {
    "load_format": "dummy",  # the weights come from the trainer
    "generation_config": "vllm",  # not the model's own sampling defaults
    "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
    "skip_tokenizer_init": True,
    "distributed_executor_backend": "uni",
    "quantization": None,
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
}

# Arguments that one of our keys sets.
_OURS = {
    "model": "policy.model_name",
    "dtype": "policy.precision",
    "max_model_len": "policy.max_seq_len",
    "max_num_seqs": "generation.max_num_seqs",
    "gpu_memory_utilization": "generation.vllm_cfg.gpu_memory_utilization",
    "enforce_eager": "generation.vllm_cfg.enforce_eager",
}


def installed_version() -> str | None:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def check(config: VllmConfig, device: torch.device) -> None:
    version = installed_version()
    if version is None:
        raise UserError("generation.backend: vLLM is not installed. In the project's folder: uv sync --extra vllm")
    if device.type == "cpu" and "cpu" not in version and "worker_cls" not in config.engine_kwargs:
        raise UserError("generation.backend: this build of vLLM needs a GPU. On a CPU, set generation.backend=builtin.")
    for name in config.engine_kwargs:
        if name in _OURS or name in FIXED or name in ("enable_sleep_mode", "weight_transfer_config", "hf_overrides"):
            advice = f"set {_OURS[name]} instead" if name in _OURS else "the library sets this itself"
            raise UserError(f"generation.vllm_cfg.engine_kwargs.{name}: {advice}")
