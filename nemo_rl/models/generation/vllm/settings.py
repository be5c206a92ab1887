"""vLLM's arguments and environment variables, and the checks that need no vLLM process."""

import logging
from importlib import metadata
from typing import Any

import torch

from nemo_rl.config.engines import VllmConfig
from nemo_rl.errors import UserError
from nemo_rl.extras import how_to_install
from nemo_rl.models.families import family_of
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.generation.native_lora import NativeLora
from nemo_rl.models.huggingface import is_vision_model, stored_config
from nemo_rl.models.modalities import sees_whole_images
from nemo_rl.models.origin import locate
from nemo_rl.models.quantized import quantization_of
from nemo_rl.models.remote_code import has_own_code

log = logging.getLogger("nemo_rl")

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the actor is already a process of its own
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "1",  # a replica's ranks must agree on them
    "VLLM_DISTRIBUTED_USE_SPLIT_GROUP": "0",  # it would have to make the default process group itself
    # Like vLLM's custom all-reduce, these assume that ranks have different GPU indices. Our workers see one GPU each.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_LORA_ENABLE_DUAL_STREAM": "0",  # It would add an adapter's output to a product that is already rounded.
}

# Warnings that our settings cause and that a user cannot act on, by logger and by how they begin.
NOISE = {
    "vllm.renderers.base": ("Chat template warmup failed", "Using None for EOS token id"),
    "vllm.v1.engine.input_processor": ("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", "vLLM has deprecated support for"),
    "vllm.lora.worker_manager": ("Loading LoRA from tensors",),
    "vllm.v1.worker.extensible_kv_cache": ("gpu_memory_utilization=%s caps",),  # the trainer and the sync need the rest
}

# Arguments that must have these values for the run to be correct.
_FIXED: dict[str, Any] = {
    "generation_config": "vllm",  # not the model's own sampling defaults
    "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
    "skip_tokenizer_init": True,
    "quantization": None,
    "data_parallel_size": 1,
    "config_format": "hf",  # Mistral's folders also describe the model in a format whose weights have other names
}
_SET_BY_ENGINE = (
    "distributed_executor_backend",
    "enable_sleep_mode",
    "weight_transfer_config",
    "hf_config_path",
    "language_model_only",
    "enable_return_routed_experts",
    "return_sampling_mask",
)
_LORA_ARGUMENTS = ("enable_lora", "max_lora_rank", "lora_target_modules", "lora_dtype", "fully_sharded_loras")

# Arguments that one of our keys sets.
_SAME_NAME = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "gpu_memory_utilization",
    "enforce_eager",
    "load_format",
)
_SET_BY_KEY = {name: f"generation.vllm_cfg.{name}" for name in (*_SAME_NAME, "dtype", "max_model_len")} | {
    "model": "policy.model_name",
    "hf_overrides": "policy.hf_config_overrides",
    "max_num_seqs": "generation.max_num_seqs",
    "mm_processor_kwargs": "policy.processor_kwargs",
}
# Arguments that may be given either as our key or in `engine_kwargs`.
_OPTIONAL = (
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "max_num_batched_tokens",
    "download_dir",
    "seed",
    "disable_log_stats",
)


def installed_version() -> str | None:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def arguments(spec: EngineSpec) -> dict[str, Any]:
    """Return the vLLM arguments that depend only on the config."""
    options = spec.options.vllm_cfg
    ours = options.model_dump(include={*_SAME_NAME, *_OPTIONAL}, exclude_none=True)
    ours |= {"max_model_len": options.max_model_len or spec.max_seq_len, "max_num_seqs": spec.options.max_num_seqs}
    given: dict[str, Any] = _FIXED | ours | options.engine_kwargs | _layout_arguments(options)
    config = spec.recipe.config()
    # For a multimodal checkpoint that trains on text, vLLM then builds no tower and loads no processor.
    given["language_model_only"] = not is_vision_model(config)
    # Such a config has loaded only if `policy.trust_remote_code` allows it. For any other, vLLM would run a folder's
    # code where the trainer runs transformers' own.
    given["trust_remote_code"] = has_own_code(config)
    given["enable_return_routed_experts"] = spec.reports_routes
    given["return_sampling_mask"] = spec.reports_kept
    if model_settings := generation_config_settings(config):
        given["override_generation_config"] = given.get("override_generation_config", {}) | model_settings
    if is_vision_model(config):  # its processor needs the tokenizer
        given |= {"skip_tokenizer_init": False, "mm_processor_kwargs": spec.recipe.processor_kwargs}
        given["mm_device_do_normalize"] = False  # it would follow the model's files instead of those settings
    if sees_whole_images(config):  # so an image must be computed in one pass, which vLLM ensures only on a GPU
        given["disable_chunked_mm_input"] = True
    compilation = given.get("compilation_config", {})
    if options.tensor_parallel_size > 1 and isinstance(compilation, dict):
        passes = {"fuse_allreduce_rms": False} | compilation.get("pass_config", {})  # it uses FlashInfer's all-reduce
        given["compilation_config"] = compilation | {"pass_config": passes}
    return given


def generation_config_settings(config: Any) -> dict[str, Any]:
    """Return the settings of a model that vLLM ignores in its config, and reads from its generation config."""
    text = config.get_text_config()
    return {name: getattr(text, name) for name in family_of(config).vllm_generation_settings}


def why_no_routes(spec: EngineSpec, device: torch.device) -> str | None:
    """Return why vLLM would refuse to report its choices of experts, or None if it would not."""
    options = spec.options.vllm_cfg
    given = options.engine_kwargs
    if options.pipeline_parallel_size > 1:
        return "vLLM reports no routes with generation.vllm_cfg.pipeline_parallel_size above 1"
    if False in (options.enable_prefix_caching, given.get("enable_prefix_caching")):
        return "vLLM reports no routes with generation.vllm_cfg.enable_prefix_caching=false"
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if given.get(name, 1) > 1:
            return f"vLLM reports no routes with generation.vllm_cfg.engine_kwargs.{name} above 1"
    if options.verifies_adaptively:
        return "vLLM reports no routes with adaptive verification in speculative decoding"
    if device.type == "cpu" and getattr(spec.recipe.config().get_text_config(), "kv_lora_rank", None):
        return "vLLM needs its prefix cache to report routes, and has none for latent attention on a CPU"
    return None


def native_lora(spec: EngineSpec, device: torch.device) -> NativeLora | None:
    """Return how vLLM applies the policy's adapter, or None if it does not."""
    if "cpu" in (installed_version() or ""):  # that build repacks the weights that `lora.round_once` multiplies
        return None
    return NativeLora.of(spec, device)


def lora_arguments(lora: NativeLora) -> dict[str, Any]:
    return {"enable_lora": True, "max_lora_rank": lora.rank, "lora_target_modules": lora.modules}


def _layout_arguments(options: VllmConfig) -> dict[str, bool]:
    if options.workers_per_replica == 1:
        return {}
    return {"enable_expert_parallel": options.expert_parallel_size > 1, "disable_custom_all_reduce": True}


def check_arguments(options: VllmConfig) -> None:
    """Refuse an entry of `engine_kwargs` that the library or another key sets."""
    section = "generation.vllm_cfg"
    for name, value in options.engine_kwargs.items():
        if (
            name in _SET_BY_KEY
            or name in _FIXED
            or name in (*_SET_BY_ENGINE, *_LORA_ARGUMENTS, *_layout_arguments(options))
        ):
            advice = f"set {_SET_BY_KEY[name]} instead" if name in _SET_BY_KEY else "the library sets this itself"
            raise UserError(f"{section}.engine_kwargs.{name}: {advice}")
        if name in _OPTIONAL and getattr(options, name) not in (None, value):
            raise UserError(f"{section}.engine_kwargs.{name} and {section}.{name} are one option, and differ")


def check(spec: EngineSpec, device: torch.device) -> None:
    """Raise a `UserError` if vLLM cannot run here with these options."""
    options = spec.options.vllm_cfg
    version = installed_version()
    section = "generation.vllm_cfg"
    if version is None:
        raise UserError(f"generation.backend: vLLM is not installed. {how_to_install('vllm')}")
    if device.type == "cpu" and "cpu" not in version and "worker_cls" not in options.engine_kwargs:
        raise UserError("generation.backend: this build of vLLM needs a GPU. On a CPU, set generation.backend=builtin.")
    if device.type == "cpu" and "worker_cls" not in options.engine_kwargs and sees_whole_images(spec.recipe.config()):
        raise UserError(
            "generation.backend: in this model an image's patches all see each other, and vLLM's CPU build computes "
            "only causal attention. Set generation.backend=builtin."
        )
    if "trust_remote_code" in options.engine_kwargs:
        log.warning("%s.engine_kwargs.trust_remote_code has no effect: policy.trust_remote_code decides.", section)
    check_arguments(options)
    if 0 < spec.options.temperature < 0.01:
        log.warning("generation.temperature: vLLM samples at 0.01 instead, its lowest temperature above 0.")
    if options.max_model_len and options.max_model_len < spec.max_seq_len:
        raise UserError(
            f"{section}.max_model_len must reach policy.max_seq_len ({spec.max_seq_len}). "
            "To limit the length of samples, lower policy.max_seq_len instead."
        )
    if options.load_format != "dummy" and spec.recipe.new_tokens:
        raise UserError(f"{section}.load_format must be dummy: the model's files lack the tokens that this run adds")
    if options.load_format != "dummy" and quantization_of(stored_config(locate(spec.recipe.name).architecture)):
        raise UserError(f"{section}.load_format must be dummy: the model's files are quantised, and the policy is not")
    if device.type == "cpu" and options.expert_parallel_size > 1 and "worker_cls" not in options.engine_kwargs:
        raise UserError(f"{section}.expert_parallel_size: vLLM does not support expert parallelism on a CPU")
