"""What can be refused about a Megatron run before a worker starts."""

import difflib
import importlib.util
import logging
from typing import Any

import torch

from nemo_rl.config.parallel import CHANGES_THE_RESULT, MegatronConfig
from nemo_rl.errors import UserError
from nemo_rl.models.policy.megatron.families import FAMILIES
from nemo_rl.models.recipe import Recipe

log = logging.getLogger("nemo_rl")

# Megatron has hundreds more. They describe the model or layout, or steer attention, RoPE and loss, which are ours.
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
    instead = f"The DTensor backend trains it: set {key}.enabled=false."
    if config.model_type not in FAMILIES:
        raise UserError(f"{key}: Megatron trains {', '.join(FAMILIES)} models, not {config.model_type}. {instead}")
    if config.hidden_act != "silu" or getattr(config, "attention_bias", False) != getattr(config, "mlp_bias", False):
        raise UserError(f"{key}: this {config.model_type} model's activation or biases are unusual. {instead}")
    if recipe.attention:
        raise UserError(f"{recipe.section}.hf_config_overrides.attn_implementation: Megatron has none. {instead}")


def check_settings(layout: MegatronConfig, config: Any, device: torch.device, key: str) -> None:
    for name in layout.transformer_config_kwargs:
        own = f"{key}.transformer_config_kwargs.{name}"
        if name not in OPEN_SETTINGS:
            nearest = difflib.get_close_matches(name, OPEN_SETTINGS, 1, 0.8)
            hint = f"did you mean {nearest[0]}?" if nearest else f"these can be: {', '.join(OPEN_SETTINGS)}"
            raise UserError(f"{own}: this cannot be set; {hint}")
        if name.startswith("moe_") and not hasattr(config, "num_experts"):
            log.warning("%s has no effect: the model has no experts.", own)
        elif name in CHANGES_THE_RESULT:
            log.warning("With %s, the result depends on the layout.", own)
    if not importlib.util.find_spec("megatron"):
        raise UserError(f"{key}.enabled: Megatron Core is not installed. On Python 3.12: uv sync --extra megatron")
    if device.type == "cpu" and not _is_emulated():
        raise UserError(f"{key}.enabled: Megatron Core needs GPUs. The DTensor backend gives the same result on a CPU.")
    if layout.transformer_config_kwargs:
        from nemo_rl.models.policy.megatron.model import transformer_config

        try:
            transformer_config(config, layout, torch.float32, device, recompute=False)
        except (AssertionError, TypeError, ValueError) as error:
            raise UserError(f"{key}.transformer_config_kwargs: {error}") from error


def _is_emulated() -> bool:
    """Megatron puts its tensors on `current_device()`, which a plugin can point at the CPU."""
    try:
        return str(torch.cuda.current_device()) == "cpu"
    except (AssertionError, RuntimeError):
        return False
