"""What becomes of a tensor in a model's files for which transformers' model has no place."""

import re
from typing import Any

from nemo_rl.checkpoint.shards import Weights
from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import is_classifier
from nemo_rl.models.model_files import HEAD

# Buffers that older versions of transformers saved, and that the model computes from its config.
_DERIVED = re.compile(
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$"
)
# Multi-token-prediction layers under a name of their own, and the value head that TRL's PPO leaves in a model.
_CARRIED = re.compile(r"(^|\.)(mtp|mtp_layers|v_head)\.")
_LAYER_NUMBER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
# The settings in which configs count their multi-token-prediction layers.
_MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def carried_tensors(unused: Weights, model: Any, files: str) -> Weights:
    """Return the unused tensors that an export copies from the base as they are.

    Buffers that the model computes itself are dropped, and a tensor of any unknown kind is refused.
    """
    declared = model._keys_to_ignore_on_load_unexpected or ()
    carried = {}
    unknown = []
    for name, tensor in unused.items():
        if _DERIVED.search(name):
            continue
        is_mtp_layer = _is_in_mtp_layer(name, model.config)
        is_replaced_head = is_classifier(model.config) and re.match(rf"{HEAD}\.", name)
        is_declared = any(re.search(pattern, name) for pattern in declared)
        if is_mtp_layer or is_replaced_head or is_declared or _CARRIED.search(name):
            carried[name] = tensor
        else:
            unknown.append(name)
    if unknown:
        raise UserError(
            f"{files} holds tensors for which a {type(model).__name__} with its config.json has no place: "
            f"{some_of(unknown)}. Without them it may be another model, so correct the config or remove them."
        )
    return carried


def _is_in_mtp_layer(name: str, config: Any) -> bool:
    """Return whether a tensor is in a multi-token-prediction layer that is numbered after the model's last layer."""
    match = _LAYER_NUMBER.search(name)
    if not match:
        return False
    first = config.get_text_config().num_hidden_layers
    return first <= int(match[1]) < first + mtp_layers(config)


def mtp_layers(config: Any) -> int:
    """Return the number of multi-token-prediction layers that a config announces."""
    return max(getattr(config.get_text_config(), name, None) or 0 for name in _MTP_COUNTS)


def remove_mtp_layers(config: Any) -> None:
    """Make a config announce no multi-token-prediction layers."""
    text = config.get_text_config()
    for name in _MTP_COUNTS:
        if getattr(text, name, None):
            setattr(text, name, 0)


def some_of(names: list[str]) -> str:
    """List the first few names for a message."""
    listed = ", ".join(sorted(names)[:5])
    return f"{listed} and {len(names) - 5} more" if len(names) > 5 else listed
