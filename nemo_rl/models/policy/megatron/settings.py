"""Checks of a Megatron run's settings, made before any worker starts."""

import difflib
import importlib.util
import logging
from collections.abc import Iterator
from typing import Any

import torch

from nemo_rl.config.parallel import CHANGES_THE_RESULT, MegatronConfig
from nemo_rl.errors import UserError
from nemo_rl.extras import TRANSFORMER_ENGINE, how_to_install
from nemo_rl.models.experts.stacked import stacked_experts
from nemo_rl.models.families import families_with, family_of
from nemo_rl.models.forms import is_vision_model
from nemo_rl.models.huggingface import skeleton
from nemo_rl.models.lora import Lora
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.megatron.architecture import needs_stacked_experts
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.recipe import Recipe

log = logging.getLogger("nemo_rl")

# The Megatron settings that a user may change. The hundreds of others describe the model or the layout, or control
# attention, RoPE and the loss, which the library implements itself.
OPEN_SETTINGS = (
    "recompute_granularity",
    "recompute_method",
    "recompute_num_layers",
    "recompute_modules",
    "distribute_saved_activations",
    "bias_activation_fusion",
    "bias_dropout_fusion",
    "gradient_accumulation_fusion",
    "deterministic_mode",
    "batch_p2p_comm",
    "batch_p2p_sync",
    "deallocate_pipeline_outputs",
    "moe_grouped_gemm",
    "moe_permute_fusion",
    "moe_router_fusion",
    "moe_router_dtype",
    "moe_token_dispatcher_type",
    "moe_flex_dispatcher_backend",
    *CHANGES_THE_RESULT,
)


def check_model(recipe: Recipe, config: Any, key: str) -> None:
    """Raise a `UserError` if Megatron cannot train this model."""
    instead = f"The DTensor backend trains it: set {key}.enabled=false."
    family = family_of(config)
    if is_vision_model(config):
        raise UserError(
            f"{key}: Megatron trains a {family.name} model only on text, with policy.images=false. {instead}"
        )
    if not family.megatron:
        trained = families_with(lambda each: each.megatron)
        raise UserError(f"{key}: Megatron trains {trained} models, not {family.name}. {instead}")
    if config.hidden_act != "silu":
        raise UserError(f"{key}: Megatron needs the activation silu, and this model has {config.hidden_act}. {instead}")
    if recipe.attention:
        raise UserError(
            f"{recipe.section}.hf_config_overrides.attn_implementation: Megatron cannot use transformers' "
            f"attention implementations. {instead}"
        )


def check_names(layout: MegatronConfig, key: str) -> None:
    """Refuse an entry of `transformer_config_kwargs` that a user may not set."""
    for name in layout.transformer_config_kwargs:
        if name not in OPEN_SETTINGS:
            nearest = difflib.get_close_matches(name, OPEN_SETTINGS, 1, 0.8)
            hint = f"did you mean {nearest[0]}?" if nearest else f"these can be: {', '.join(OPEN_SETTINGS)}"
            raise UserError(f"{key}.transformer_config_kwargs.{name}: this cannot be set; {hint}")


def check_settings(spec: ModelSpec, config: Any, device: torch.device, key: str) -> None:
    """Check the installation and `transformer_config_kwargs`, and warn about slow or unused settings."""
    layout = spec.layout
    kwargs_key = f"{key}.transformer_config_kwargs"
    assert isinstance(layout, MegatronConfig)
    check_names(layout, key)
    if not importlib.util.find_spec("megatron"):
        raise UserError(f"{key}.enabled: Megatron Core is not installed. {how_to_install('megatron')}")
    if device.type == "cpu" and not _is_emulated():
        raise UserError(f"{key}.enabled: Megatron Core needs GPUs. The DTensor backend gives the same result on a CPU.")
    has_megatron_experts = _has_megatron_experts(spec.recipe, config)
    if has_megatron_experts and (reason := _why_no_transformer_engine(spec, device)):
        log.warning("%s: the experts will run one at a time, which is much slower, because %s", key, reason)
    if not layout.transformer_config_kwargs:
        return
    from nemo_rl.models.policy.megatron.model import transformer_config, uses_transformer_engine

    dtype = compute_dtype(spec.precision, device)
    for name, problem in _unmet_needs(layout, uses_transformer_engine(device, dtype)):
        raise UserError(f"{kwargs_key}.{name}: {problem}")
    try:
        settings = transformer_config(config, layout, dtype, device, recompute=spec.gradient_checkpointing)
    except (AssertionError, TypeError, ValueError) as error:
        raise UserError(f"{kwargs_key}: {error}") from error
    if spec.gradient_checkpointing and settings.recompute_granularity != "full":
        log.warning("%s.gradient_checkpointing has no effect: %s overrides it.", spec.recipe.section, kwargs_key)
    for name, value in layout.transformer_config_kwargs.items():
        if reason := _why_unused(name, settings, has_megatron_experts):
            log.warning("%s.%s has no effect: %s.", kwargs_key, name, reason)
        elif name in CHANGES_THE_RESULT and value:
            log.warning("With %s.%s, the result depends on the layout.", kwargs_key, name)


def _has_megatron_experts(recipe: Recipe, config: Any) -> bool:
    """Return whether any layer will run Megatron's own experts, and not transformers' stacked ones."""
    model = skeleton(config)
    adapted = Lora(recipe, model).expert_targets if recipe.lora.rank else []
    with_adapters = {layer.rpartition(".")[0] for layer in adapted}
    others = [experts for path, experts in stacked_experts(model).items() if path not in with_adapters]
    return not all(map(needs_stacked_experts, others))


def _why_no_transformer_engine(spec: ModelSpec, device: torch.device) -> str | None:
    """Return why the workers will not use Transformer Engine, or None if they will."""
    if not importlib.util.find_spec("transformer_engine"):
        return f"Transformer Engine is not installed. {how_to_install(TRANSFORMER_ENGINE)}"
    if compute_dtype(spec.precision, device) == torch.float32:
        return f"Transformer Engine is not used in fp32. Set {spec.recipe.section}.precision=bf16."
    if torch.cuda.is_available():  # a driver without a GPU cannot try it
        return engine_load_problem()
    return None


def engine_load_problem() -> str | None:
    """Return why an installed Transformer Engine fails to load, or None.

    Megatron may ignore such a failure silently.
    """
    try:
        importlib.import_module("transformer_engine.pytorch")
    except (AssertionError, ImportError, OSError, RuntimeError) as error:
        return f"Transformer Engine does not load ({error}). {how_to_install(TRANSFORMER_ENGINE)}"
    return None


def _unmet_needs(layout: MegatronConfig, use_te: bool) -> Iterator[tuple[str, str]]:
    """Yield (setting, problem) for mistakes that Megatron would report only in a worker, or not at all."""
    user_settings = layout.transformer_config_kwargs
    for name in ("moe_grouped_gemm", "moe_permute_fusion", "moe_router_fusion"):
        if user_settings.get(name) and not use_te:
            yield name, "this needs Transformer Engine, and bf16 or fp16"
    if user_settings.get("gradient_accumulation_fusion") and not importlib.util.find_spec(
        "fused_weight_gradient_mlp_cuda"
    ):
        yield "gradient_accumulation_fusion", "this needs Apex, built with its CUDA extensions"
    name = "moe_token_dispatcher_type"
    dispatcher = user_settings.get(name, "alltoall")
    if dispatcher not in ("alltoall", "allgather", "flex"):
        yield name, f"choose from alltoall, allgather and flex, not {dispatcher!r}"
    if dispatcher == "allgather" and (layout.sizes.expert > 1 or layout.sizes.pipeline > 1):
        yield name, "with expert or pipeline parallelism, allgather needs micro-batches of one length; use alltoall"
    if dispatcher == "flex" and not importlib.util.find_spec("deep_ep"):
        yield name, "flex needs DeepEP"


def _why_unused(name: str, settings: Any, has_megatron_experts: bool) -> str | None:
    """Return why a Megatron setting has no effect in this run, or None if it has one."""
    is_full = settings.recompute_granularity == "full"
    has_stages = settings.pipeline_model_parallel_size > 1
    # Each entry has the prefixes of some settings, the condition for them to apply, and the reason if it fails.
    needs: list[tuple[str | tuple[str, ...], Any, str]] = [
        ("moe_", settings.num_moe_experts, "the model has no experts"),
        ("moe_grouped_gemm", has_megatron_experts, "experts with biases or an adapter use torch's grouped product"),
        ("moe_router_fusion", settings.moe_router_score_function == "softmax", "the router scores with a sigmoid"),
        ("moe_router_load_balancing_type", settings.moe_aux_loss_coeff, "moe_aux_loss_coeff is 0"),
        ("moe_token_drop_policy", settings.moe_expert_capacity_factor, "moe_expert_capacity_factor is not set"),
        ("moe_flex_", settings.moe_token_dispatcher_type == "flex", "moe_token_dispatcher_type is not flex"),
        (("recompute_method", "recompute_num", "distribute_saved"), is_full, "recompute_granularity is not full"),
        ("recompute_modules", settings.recompute_granularity == "selective", "recompute_granularity is not selective"),
        (("batch_p2p_", "deallocate_pipeline_"), has_stages, "there is one stage"),
    ]
    return next((reason for starts, is_met, reason in needs if name.startswith(starts) and not is_met), None)


def _is_emulated() -> bool:
    """Return whether a plugin runs Megatron on the CPU, by making `torch.cuda.current_device()` return it."""
    try:
        return str(torch.cuda.current_device()) == "cpu"
    except (AssertionError, RuntimeError):
        return False
