"""Replacing the parts of a job that this machine does not have, or that a rehearsal must not touch."""

from dataclasses import fields
from importlib.util import find_spec

from nemo_rl.config.parallel import CHANGES_THE_RESULT, DTensorConfig, MegatronConfig
from nemo_rl.config.policy import ModelConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.errors import UserError
from nemo_rl.extras import how_to_install
from nemo_rl.models.generation.vllm import settings as vllm
from nemo_rl.runtime.rehearsal.changes import Changes, trained_models
from nemo_rl.runtime.rehearsal.checklist import Checklist

# Megatron's settings that choose kernels from Transformer Engine, Apex or DeepEP. None of those runs in fp32.
_MEGATRON_KERNELS = (
    "gradient_accumulation_fusion",
    "moe_grouped_gemm",
    "moe_permute_fusion",
    "moe_router_fusion",
    "moe_token_dispatcher_type",
    "moe_flex_dispatcher_backend",
)


def with_substitutes(config: RunConfig, checklist: Checklist) -> RunConfig:
    """Return the job, still at its real size, with only the engine and the backends that can be rehearsed here."""
    changes = Changes(config, checklist)
    if config.generates:
        _substitute_engine(changes)
    for key, model in trained_models(config).items():
        if model.megatron_cfg.enabled:
            _substitute_megatron(changes, key, model)
        elif model.dtensor_cfg.liger and not find_spec("liger_kernel"):
            changes.give_up(f"{key}.dtensor_cfg.liger", False, f"Liger is not installed. {_advice('liger')}")
    return changes.config


def _advice(extra: str) -> str:
    return how_to_install(extra).removesuffix(".")


def _substitute_engine(changes: Changes) -> None:
    options = changes.config.generation
    instead = "so the built-in engine sampled"
    if options.urls:
        changes.give_up("generation.urls", [], f"a sync would replace the weights of those servers, {instead}")
        changes.set({"generation.backend": "builtin"})
    elif options.backend == "sglang":
        changes.give_up("generation.backend", "builtin", f"SGLang is not rehearsed, {instead}")
    elif options.backend in ("vllm", "auto") and not vllm.installed_version():
        changes.give_up("generation.backend", "builtin", f"vLLM is not installed, {instead}. {_advice('vllm')}")


def check_vllm_arguments(names: list[str]) -> None:
    """Refuse a name in `engine_kwargs` that vLLM does not know, as the job's engines would when they start."""
    from vllm import EngineArgs

    unknown = set(names) - {field.name for field in fields(EngineArgs)}
    if unknown:
        raise UserError(f"generation.vllm_cfg.engine_kwargs: vLLM has no argument {', '.join(sorted(unknown))}")


def _substitute_megatron(changes: Changes, key: str, model: ModelConfig) -> None:
    layout = model.megatron_cfg
    if not find_spec("megatron"):
        reason = f"Megatron is not installed, so DTensor trained, without expert parallelism. {_advice('megatron')}"
        changes.give_up(f"{key}.megatron_cfg", MegatronConfig(), reason)
        in_its_place = DTensorConfig(
            tensor_parallel_size=layout.sizes.tensor,
            context_parallel_size=layout.sizes.context,
            pipeline_parallel_size=layout.sizes.pipeline,
        )
        changes.set({f"{key}.dtensor_cfg": in_its_place})
        return
    settings_key = f"{key}.megatron_cfg.transformer_config_kwargs"
    kept = {}
    for name, value in layout.transformer_config_kwargs.items():
        if name in _MEGATRON_KERNELS:
            changes.checklist.add_gap(f"{settings_key}.{name}: it chooses a kernel for half precision on a GPU.")
        elif name in CHANGES_THE_RESULT:
            changes.checklist.add_gap(f"{settings_key}.{name}: with it, the gradient would not be transformers'.")
        else:
            kept[name] = value
    changes.set({settings_key: kept})
