"""What it takes to start vLLM with the kernels of `cpu_kernels.vllm`. Importing this does not import vLLM."""

from typing import Any

ENVIRONMENT = {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

BLOCK_SIZE = 32  # the tokens in a block of vLLM's cache

# The limits on a shrunken model. The kernels take heads, experts and states of any size, but vLLM's own code needs
# these settings of the language model's config to be multiples of these numbers. It also needs a hybrid to keep at
# least one recurrent layer.
MULTIPLES = {"attention_chunk_size": BLOCK_SIZE}

# The options of `generation.vllm_cfg`.
OPTIONS: dict[str, Any] = {
    "enforce_eager": True,
    "gpu_memory_utilization": 0.05,
    "engine_kwargs": {
        "worker_cls": "nemo_rl.cpu_kernels.vllm.Worker",
        "compilation_config": {"custom_ops": ["none"]},
        "kv_cache_memory_bytes": 1 << 26,
        "block_size": BLOCK_SIZE,
        # Only latent attention reads this. On a processor with AMX it would otherwise take other kernels.
        "attention_backend": "CPU_MLA",
    },
}
