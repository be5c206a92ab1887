"""What it takes to start vLLM with the kernels of `cpu_kernels.vllm`. Importing this does not import vLLM."""

from typing import Any

ENVIRONMENT = {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

# The options of `generation.vllm_cfg`.
OPTIONS: dict[str, Any] = {
    "enforce_eager": True,
    "gpu_memory_utilization": 0.05,
    "engine_kwargs": {
        "worker_cls": "nemo_rl.cpu_kernels.vllm.Worker",
        "compilation_config": {"custom_ops": ["none"]},
        "kv_cache_memory_bytes": 1 << 26,
        "block_size": 32,
        # Only latent attention reads this. On a processor with AMX it would otherwise take other kernels.
        "attention_backend": "CPU_MLA",
    },
}
