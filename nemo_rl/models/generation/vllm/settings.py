"""What vLLM is told, and the checks that need no vLLM process."""

import logging
from importlib import metadata
from typing import Any

import torch

from nemo_rl.config.engines import VllmConfig
from nemo_rl.errors import UserError
from nemo_rl.extras import how_to_install
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.generation.native_lora import NativeLora
from nemo_rl.models.huggingface import is_vision_model, stored_config
from nemo_rl.models.origin import locate
from nemo_rl.models.quantized import quantization_of

log = logging.getLogger("nemo_rl")

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the actor is already a process of its own
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "1",  # a replica's ranks must agree on them
    "VLLM_DISTRIBUTED_USE_SPLIT_GROUP": "0",  # it would have to make the default process group itself
    # Like its own all-reduce, these take each rank's GPU to have another index, and each of our workers sees only one.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_LORA_ENABLE_DUAL_STREAM": "0",  # it adds an adapter's output to a product that has been rounded
}

# Warnings that follow from what it is told, and mean nothing to a user.
NOISE = {
    "vllm.renderers.base": ("Chat template warmup failed", "Using None for EOS token id"),
    "vllm.v1.engine.input_processor": ("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", "vLLM has deprecated support for"),
    "vllm.lora.worker_manager": ("Loading LoRA from tensors",),
    "vllm.v1.worker.extensible_kv_cache": ("gpu_memory_utilization=%s caps",),  # the trainer and the sync need the rest
}

# Arguments on which the run's correctness rests.
_FIXED: dict[str, Any] = {
    "generation_config": "vllm",  # not the model's own sampling defaults
    "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
    "skip_tokenizer_init": True,
    "quantization": None,
    "data_parallel_size": 1,
}
_SET_AT_THE_START = ("distributed_executor_backend", "enable_sleep_mode", "weight_transfer_config", "hf_overrides")
_OF_LORA = ("enable_lora", "max_lora_rank", "lora_target_modules", "lora_dtype", "fully_sharded_loras")

# Arguments that one of our keys sets.
_PLAIN = ("tensor_parallel_size", "pipeline_parallel_size", "gpu_memory_utilization", "enforce_eager", "load_format")
_OURS = {name: f"generation.vllm_cfg.{name}" for name in (*_PLAIN, "dtype", "max_model_len")} | {
    "model": "policy.model_name",
    "max_num_seqs": "generation.max_num_seqs",
    "mm_processor_kwargs": "policy.processor_kwargs",
}
# These may be in `engine_kwargs` instead.
_OPTIONAL = (
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "max_num_batched_tokens",
    "download_dir",
    "seed",
    "trust_remote_code",
    "disable_log_stats",
)


def installed_version() -> str | None:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def arguments(spec: EngineSpec) -> dict[str, Any]:
    """Those that the options alone decide."""
    options = spec.options.vllm_cfg
    ours = options.model_dump(include={*_PLAIN, *_OPTIONAL}, exclude_none=True)
    ours |= {"max_model_len": options.max_model_len or spec.max_seq_len, "max_num_seqs": spec.options.max_num_seqs}
    given = _FIXED | ours | options.engine_kwargs | _of_the_layout(options)
    if is_vision_model(spec.recipe.config()):  # its processor needs the tokenizer
        given |= {"skip_tokenizer_init": False, "mm_processor_kwargs": spec.recipe.processor_kwargs}
        given["mm_device_do_normalize"] = False  # which would go by the model's files, and not by those settings
    if options.tensor_parallel_size > 1 and isinstance(compilation := given.get("compilation_config", {}), dict):
        passes = {"fuse_allreduce_rms": False} | compilation.get("pass_config", {})  # it is FlashInfer's all-reduce
        given["compilation_config"] = compilation | {"pass_config": passes}
    return given


def native_lora(spec: EngineSpec, device: torch.device) -> NativeLora | None:
    """Return how vLLM applies the policy's adapter, or None if it does not."""
    if "cpu" in (installed_version() or ""):  # that build repacks the weights that `lora.round_once` multiplies
        return None
    return NativeLora.of(spec, device)


def lora_arguments(lora: NativeLora) -> dict[str, Any]:
    return {"enable_lora": True, "max_lora_rank": lora.rank, "lora_target_modules": lora.modules}


def _of_the_layout(options: VllmConfig) -> dict[str, bool]:
    if options.workers_per_replica == 1:
        return {}
    return {"enable_expert_parallel": options.expert_parallel_size > 1, "disable_custom_all_reduce": True}


def check(spec: EngineSpec, device: torch.device) -> None:
    options, version, section = spec.options.vllm_cfg, installed_version(), "generation.vllm_cfg"
    if version is None:
        raise UserError(f"generation.backend: vLLM is not installed. {how_to_install('vllm')}")
    if device.type == "cpu" and "cpu" not in version and "worker_cls" not in options.engine_kwargs:
        raise UserError("generation.backend: this build of vLLM needs a GPU. On a CPU, set generation.backend=builtin.")
    for name, value in options.engine_kwargs.items():
        if name in _OURS or name in _FIXED or name in (*_SET_AT_THE_START, *_OF_LORA, *_of_the_layout(options)):
            advice = f"set {_OURS[name]} instead" if name in _OURS else "the library sets this itself"
            raise UserError(f"{section}.engine_kwargs.{name}: {advice}")
        if name in _OPTIONAL and getattr(options, name) not in (None, value):
            raise UserError(f"{section}.engine_kwargs.{name} and {section}.{name} are one option, and differ")
    if 0 < spec.options.temperature < 0.01:
        log.warning("generation.temperature: vLLM raises it to 0.01.")
    if options.max_model_len and options.max_model_len < spec.max_seq_len:
        raise UserError(f"{section}.max_model_len must reach policy.max_seq_len ({spec.max_seq_len}), so lower that")
    if options.load_format != "dummy" and spec.recipe.new_tokens:
        raise UserError(f"{section}.load_format must be dummy: the model's files lack the tokens that this run adds")
    if options.load_format != "dummy" and quantization_of(stored_config(locate(spec.recipe.name).architecture)):
        raise UserError(f"{section}.load_format must be dummy: the model's files are quantised, and the policy is not")
    if device.type == "cpu" and options.expert_parallel_size > 1 and "worker_cls" not in options.engine_kwargs:
        raise UserError(f"{section}.expert_parallel_size: vLLM's kernels for a CPU take all experts")
