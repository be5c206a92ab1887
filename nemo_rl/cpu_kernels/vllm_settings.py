"""What it takes to start vLLM with the kernels of `vllm_on_cpu`."""

ENVIRONMENT = {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
OPTIONS = {
    "enforce_eager": True,
    "gpu_memory_utilization": 0.05,
    "engine_kwargs": {
        "worker_cls": "nemo_rl.cpu_kernels.vllm.Worker",
        "compilation_config": {"custom_ops": ["none"]},
        "kv_cache_memory_bytes": 1 << 26,
        "block_size": 32,
    },
}
