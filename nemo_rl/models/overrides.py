"""The user's changes to a model's config."""

import copy
import difflib
import re
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nemo_rl.errors import UserError

_ROPE = ("rope_parameters", "rope_scaling", "rope_theta")
_OURS = ("architectures", "dtype", "model_type", "vocab_size", "use_cache", "output_router_logits")
_OFF = re.compile("dropout|pdrop|router_aux_loss|router_jitter")
_WINDOW = {"sliding_window", "use_sliding_window", "max_window_layers"}
_ATTENTIONS = ("eager", "sdpa", "flash_attention_2")


def overridden(config: Any, overrides: dict[str, Any], section: str) -> Any:
    """Return a model's config with `hf_config_overrides` applied and checked. The original is not changed."""
    if not overrides:
        return config
    config = copy.deepcopy(config)
    text = config.get_text_config()
    known = [*text.to_dict(), *text.attribute_map, "attn_implementation"]
    if hasattr(text, "rope_parameters"):
        known += _ROPE
    for name, value in overrides.items():
        key = f"{section}.hf_config_overrides.{name}"
        if name not in known:
            nearest = "".join(f"; did you mean {other}?" for other in difflib.get_close_matches(name, known, 1))
            raise UserError(f"{key}: a {text.model_type} model has no such setting{nearest}")
        if name in _OURS:
            raise UserError(f"{key}: the library decides this setting")
        if value and _OFF.search(name):
            raise UserError(f"{key}: a model's own dropout and a router's auxiliary loss and noise are always off")
        if name == "attn_implementation" and value not in _ATTENTIONS:
            raise UserError(f"{key}: choose from {', '.join(_ATTENTIONS)}")
        try:
            if name in _ROPE:
                _change_rope(text, {name: value} if name == "rope_theta" else dict(value))
            elif name != "attn_implementation":  # which concerns training alone
                setattr(text, name, value)
        except Exception as error:  # transformers' checks raise several kinds
            raise UserError(f"{key}: {error}") from error
    try:
        if overrides.keys() & _WINDOW:
            _change_window(text, overrides)
        text.validate()
    except Exception as error:
        raise UserError(f"{section}.hf_config_overrides: {error}") from error
    return config


def _change_window(config: Any, overrides: dict[str, Any]) -> None:
    """Work out anew which layers have a sliding window, which a config does only when it is built."""
    settings = config.to_dict()
    if "max_window_layers" in settings and "layer_types" not in overrides:
        settings.pop("layer_types", None)
    rebuilt = type(config).from_dict(settings)
    for name in {"sliding_window", "layer_types"} & rebuilt.to_dict().keys():
        setattr(config, name, getattr(rebuilt, name))
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if any(overrides.get(name) for name in _WINDOW) and not (config.sliding_window and "sliding_attention" in kinds):
        raise ValueError(f"no layer would have a window. Set all of {', '.join(sorted(_WINDOW & settings.keys()))}.")


def _change_rope(config: Any, changes: dict[str, Any]) -> None:
    """Apply changes to the RoPE settings. A new type replaces the model's own scaling, and other keys adjust it."""
    old = config.rope_parameters
    if "rope_type" not in old:  # one setting for each kind of layer
        config.rope_parameters = {kind: old[kind] | changes.pop(kind, {}) for kind in old}
        if changes:
            raise ValueError(f"this model has a RoPE for each kind of layer: use rope_parameters.{next(iter(old))}")
    else:
        if kind := changes.pop("type", changes.get("rope_type")):
            if kind not in (kinds := ["default", *ROPE_INIT_FUNCTIONS]):
                raise ValueError(f"rope_type is one of {', '.join(kinds)}")
            old = {name: old[name] for name in ("rope_theta", "partial_rotary_factor") if name in old}
            changes["rope_type"] = kind
        elif old["rope_type"] == "default" and changes.keys() - old.keys():
            raise ValueError("the model has no scaling to change, so give a rope_type")
        config.rope_parameters = old | changes
    config.standardize_rope_params()
    config.validate_rope()
