"""Applying `hf_config_overrides`, the user's changes to a model's config."""

import copy
import difflib
import re
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nemo_rl.errors import UserError

_ROPE_SETTINGS = ("rope_parameters", "rope_scaling", "rope_theta")
_WINDOW_SETTINGS = {"sliding_window", "use_sliding_window", "max_window_layers"}
_SET_BY_THE_LIBRARY = ("architectures", "dtype", "model_type", "vocab_size", "use_cache", "output_router_logits")
_ALWAYS_OFF = re.compile("dropout|pdrop|router_aux_loss|router_jitter")
_ATTENTION_IMPLEMENTATIONS = ("eager", "sdpa", "flash_attention_2")


def apply_overrides(config: Any, overrides: dict[str, Any], section: str) -> Any:
    """Return a model's config with `hf_config_overrides` applied and checked. The original is not changed."""
    if not overrides:
        return config
    config = copy.deepcopy(config)
    text_config = config.get_text_config()
    known = [*text_config.to_dict(), *text_config.attribute_map, "attn_implementation"]
    if hasattr(text_config, "rope_parameters"):
        known += _ROPE_SETTINGS
    for name, value in overrides.items():
        key = f"{section}.hf_config_overrides.{name}"
        if name not in known:
            message = f"{key}: a {text_config.model_type} model has no such setting"
            if close := difflib.get_close_matches(name, known, n=1):
                message += f"; did you mean {close[0]}?"
            raise UserError(message)
        _check_allowed(name, value, key)
        try:
            _apply(text_config, name, value)
        except Exception as error:  # transformers' checks raise several kinds
            raise UserError(f"{key}: {error}") from error
    try:
        if overrides.keys() & _WINDOW_SETTINGS:
            _change_window(text_config, overrides)
        text_config.validate()
    except Exception as error:
        raise UserError(f"{section}.hf_config_overrides: {error}") from error
    return config


def _check_allowed(name: str, value: Any, key: str) -> None:
    """Refuse an override that the library would undo, or that it cannot train with."""
    if name in _SET_BY_THE_LIBRARY:
        raise UserError(f"{key}: the library decides this setting")
    if value and _ALWAYS_OFF.search(name):
        raise UserError(f"{key}: a model's own dropout and a router's auxiliary loss and noise are always off")
    if name == "attn_implementation" and value not in _ATTENTION_IMPLEMENTATIONS:
        raise UserError(f"{key}: choose from {', '.join(_ATTENTION_IMPLEMENTATIONS)}")


def _apply(config: Any, name: str, value: Any) -> None:
    if name == "rope_theta":
        _change_rope(config, {name: value})
    elif name in _ROPE_SETTINGS:
        _change_rope(config, dict(value))
    elif name != "attn_implementation":  # only the trainer reads that, so it stays out of the config
        setattr(config, name, value)


def _change_window(config: Any, overrides: dict[str, Any]) -> None:
    """Work out anew which layers have a sliding window, which a config does only when it is built."""
    settings = config.to_dict()
    if "max_window_layers" in settings and "layer_types" not in overrides:
        settings.pop("layer_types", None)
    rebuilt = type(config).from_dict(settings)
    for name in {"sliding_window", "layer_types"} & rebuilt.to_dict().keys():
        setattr(config, name, getattr(rebuilt, name))
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    asks_for_a_window = any(overrides.get(name) for name in _WINDOW_SETTINGS)
    if asks_for_a_window and not (config.sliding_window and "sliding_attention" in layer_types):
        needed = ", ".join(sorted(_WINDOW_SETTINGS & settings.keys()))
        raise ValueError(f"no layer would have a window. Set all of {needed}.")


def _change_rope(config: Any, changes: dict[str, Any]) -> None:
    """Apply changes to the RoPE settings, and have transformers check the result."""
    if "rope_type" in config.rope_parameters:
        config.rope_parameters = _changed_rope(config.rope_parameters, changes)
    else:
        config.rope_parameters = _changed_rope_by_layer_type(config.rope_parameters, changes)
    config.standardize_rope_params()
    config.validate_rope()


def _changed_rope(old: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return the changed RoPE settings. A new type replaces the model's own scaling, and other keys adjust it."""
    rope_type = changes.pop("type", changes.get("rope_type"))  # `type` is the older spelling
    if not rope_type:
        if old["rope_type"] == "default" and changes.keys() - old.keys():
            raise ValueError("the model has no scaling to change, so give a rope_type")
        return old | changes
    known_types = ["default", *ROPE_INIT_FUNCTIONS]
    if rope_type not in known_types:
        raise ValueError(f"rope_type is one of {', '.join(known_types)}")
    unscaled = {name: old[name] for name in ("rope_theta", "partial_rotary_factor") if name in old}
    return unscaled | changes | {"rope_type": rope_type}


def _changed_rope_by_layer_type(old: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return the changed RoPE settings of a model that has separate ones for each type of layer."""
    if changes.keys() - old.keys():
        example = next(iter(old))
        raise ValueError(f"this model has a RoPE for each kind of layer: use rope_parameters.{example}")
    return {layer_type: settings | changes.get(layer_type, {}) for layer_type, settings in old.items()}
