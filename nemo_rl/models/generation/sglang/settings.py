"""SGLang's arguments and environment variables, and the checks that need no SGLang process."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import torch

from nemo_rl.config.engines import SglangConfig
from nemo_rl.distributed.network import loopback_interface
from nemo_rl.distributed.slot import Slot
from nemo_rl.errors import UserError
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.generation.native_lora import NativeLora
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.remote_code import has_own_code

_SECTION = "generation.sglang_cfg"
_CONTEXT_MARGIN = 5  # SGLang's context must be this many tokens longer than the longest sample
_FUSION = "flashinfer_allreduce_fusion_backend"

# Arguments that must have these values. Any other changes what is sampled, or breaks weight updates.
_FIXED: dict[str, Any] = {
    "load_format": "dummy",  # the weights come from the trainer
    "skip_tokenizer_init": True,
    "skip_server_warmup": True,
    "sampling_defaults": "openai",  # not the model's own
    "incremental_streaming_output": True,
    "enable_custom_logit_processor": True,
    "preferred_sampling_params": None,
    "allow_auto_truncate": False,
    "speculative_algorithm": None,
    "quantization": None,
    "disable_multimodal": True,  # or it would load the processor of a multimodal checkpoint that trains on text
    "dp_size": 1,
    "base_gpu_id": 0,
}
_NETWORK_ARGUMENTS = ("host", "port", "api_key", "admin_api_key", "nnodes", "node_rank", "dist_init_addr", "nccl_port")
_FRONTEND_ARGUMENTS = ("use_ray", "grpc_mode", "encoder_only", "is_embedding", "tokenizer_worker_num", "weight_version")
_LORA_ARGUMENTS = ("enable_lora", "max_lora_rank", "lora_target_modules", "max_device_loras", "lora_backend")

# Arguments that one of our keys sets.
_SET_BY_KEY = {
    "model_path": "policy.model_name",
    "json_model_override_args": "policy.hf_config_overrides",
    "context_length": "policy.max_seq_len",
    "max_running_requests": "generation.max_num_seqs",
    "enable_memory_saver": "generation.offload",
    "dtype": f"{_SECTION}.dtype",
    "tp_size": f"{_SECTION}.tensor_parallel_size",
    "pp_size": f"{_SECTION}.pipeline_parallel_size",
    "ep_size": f"{_SECTION}.expert_parallel_size",
    "mem_fraction_static": f"{_SECTION}.gpu_memory_utilization",
    "disable_cuda_graph": f"{_SECTION}.enforce_eager",
    "disable_radix_cache": f"{_SECTION}.enable_prefix_caching",
    "chunked_prefill_size": f"{_SECTION}.max_num_batched_tokens",
    "max_prefill_tokens": f"{_SECTION}.max_num_batched_tokens",
}
RESERVED = (*_FIXED, *_NETWORK_ARGUMENTS, *_FRONTEND_ARGUMENTS, *_LORA_ARGUMENTS, *_SET_BY_KEY)

# Our values would bring in other versions of its packages, recompile them at each start, or change its log-probs.
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "SGLANG_RETURN_ORIGINAL_LOGPROB")
# SGLang cannot release memory in the expandable segments that a trainer may ask for.
_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def check_arguments(options: SglangConfig) -> None:
    """Refuse an entry of `engine_kwargs` that the library or another key sets."""
    for name in options.engine_kwargs:
        if name in RESERVED:
            advice = f"set {_SET_BY_KEY[name]} instead" if name in _SET_BY_KEY else "the library sets this itself"
            raise UserError(f"{_SECTION}.engine_kwargs.{name}: {advice}")


def check(spec: EngineSpec, device: torch.device) -> None:
    """Raise a `UserError` if SGLang cannot run here with these options."""
    options = spec.options.sglang_cfg
    if sys.platform != "linux":
        raise UserError("generation.backend: SGLang runs only on Linux. To use a server there, set generation.urls.")
    if options.python and not shutil.which(Path(options.python).expanduser()):
        raise UserError(f"{_SECTION}.python: there is no program {options.python}")
    if device.type == "cpu" and not options.python and options.engine_kwargs.get("device") != "cpu":
        raise UserError(
            "generation.backend: the published SGLang needs a GPU. On a CPU, set generation.backend=builtin, "
            f"or name a CPU build of SGLang in {_SECTION}.python."
        )
    check_arguments(options)
    if options.engine_kwargs.get("device", device.type) != device.type:
        raise UserError(f"{_SECTION}.engine_kwargs.device: the library sets this itself")
    budget = options.max_num_batched_tokens or spec.max_seq_len
    if options.enable_chunked_prefill is False and budget < spec.max_seq_len:
        raise UserError(
            f"{_SECTION}.max_num_batched_tokens: without chunked prefill, "
            f"it must be at least policy.max_seq_len ({spec.max_seq_len})"
        )


def given_python(spec: EngineSpec) -> Path | None:
    """Return the Python in which the user has installed SGLang, if the config names one."""
    given = spec.options.sglang_cfg.python
    if not given:
        return None
    return Path(shutil.which(Path(given).expanduser()) or given)


def arguments(spec: EngineSpec, slot: Slot, model: Path) -> dict[str, Any]:
    """Return SGLang's `ServerArgs`. A worker sees only one GPU, so each rank runs as a separate SGLang node."""
    options = spec.options.sglang_cfg
    dtype = str(compute_dtype(spec.precision, slot.device)).removeprefix("torch.")
    defaults = {
        "device": slot.device.type,
        "log_level": "warning" if options.disable_log_stats else "info",
        "log_level_http": "warning",
        "sleep_on_idle": True,  # otherwise it spins on a core while the policy trains
        "grammar_backend": "none",
        "disable_custom_all_reduce": slot.world_size > 1,  # its all-reduce must see the other ranks' GPUs
        # So must FlashInfer's, which SGLang turns on for some models on Blackwell. Leave it to a user who chose it.
        "enforce_disable_flashinfer_allreduce_fusion": not options.engine_kwargs.get(_FUSION),
    }
    ours = {
        "model_path": str(model),
        "dtype": dtype if options.dtype == "auto" else options.dtype,
        "context_length": spec.max_seq_len + _CONTEXT_MARGIN,
        "max_running_requests": spec.options.max_num_seqs,
        "mem_fraction_static": options.gpu_memory_utilization,
        "enable_memory_saver": can_sleep(spec, slot),
        "disable_cuda_graph": options.enforce_eager,
        "disable_radix_cache": options.enable_prefix_caching is False,
        "chunked_prefill_size": -1 if options.enable_chunked_prefill is False else options.max_num_batched_tokens,
        "max_prefill_tokens": options.max_num_batched_tokens,
        "tp_size": options.tensor_parallel_size,
        "pp_size": options.pipeline_parallel_size,
        "ep_size": options.expert_parallel_size,
        "nnodes": slot.world_size,
        "node_rank": slot.rank,
    }
    if has_own_code(spec.recipe.config()):  # the config has loaded, so `policy.trust_remote_code` allows it
        ours["trust_remote_code"] = True
    if lora := native_lora(spec, slot.device):
        ours |= {
            "enable_lora": True,
            "max_lora_rank": lora.rank,
            "lora_target_modules": lora.modules,
            "max_device_loras": 1,
            "lora_backend": "csgmv" if slot.device.type == "cuda" else "torch_native",
            "enable_weights_cpu_backup": spec.has_a_fixed_base and not spec.adapted_experts and can_sleep(spec, slot),
        }
    return defaults | options.engine_kwargs | ours | _FIXED


def native_lora(spec: EngineSpec, device: torch.device) -> NativeLora | None:
    """Return how SGLang applies the policy's adapter, or None if it does not."""
    if device.type == "cpu" and torch.cpu.get_capabilities().get("amx_bf16"):
        return None  # there it repacks the weights that `launch.py` multiplies
    if device.type == "cpu" and spec.options.sglang_cfg.tensor_parallel_size > 1:
        return None  # there it pads each rank's shard of the weights, but not of an adapter
    return NativeLora.of(spec, device)


def can_sleep(spec: EngineSpec, slot: Slot) -> bool:
    """Return whether SGLang releases its GPU memory while another model runs."""
    return slot.device.type == "cuda" and bool(spec.options.offload)


def variables(spec: EngineSpec, slot: Slot, python: Path, rendezvous: str) -> dict[str, str]:
    """Return the environment variables of SGLang's processes."""
    inherited = {name: value for name, value in os.environ.items() if name not in (*_NOT_INHERITED, *_ALLOCATOR)}
    ours = {
        "PATH": os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)]),  # it compiles with ninja
        "HF_HUB_OFFLINE": "1",
        "SGLANG_HOST_IP": slot.host,  # otherwise it finds its address by routing towards a public one
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": rendezvous,
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # for the margin, which no request reaches
        "SGLANG_RUST_SERVER": "0",
        "no_proxy": "*",  # it calls its own server
    }
    if slot.host.startswith("127."):
        ours |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback_interface())
    if slot.device.type == "cpu":
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        ours |= {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_CPU_OMP_THREADS_BIND": cores}
    for name, value in spec.options.sglang_cfg.env_vars.items():
        ours[name] = str(int(value) if isinstance(value, bool) else value)
    return inherited | ours
