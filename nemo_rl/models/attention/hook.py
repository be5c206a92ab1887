"""The hook that makes a transformers model call our attention."""

from typing import Any, Protocol

from torch import Tensor
from transformers import AttentionInterface

from nemo_rl.models.huggingface import is_vision_model

_NAME = "nemo_rl"


class Attend(Protocol):
    """An attention function that already knows which tokens of the row see each other."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        """Map states of shape [1, heads, tokens, size] to [1, tokens, heads, size]. A `window` of 0 means no limit."""


def use_our_attention(model: Any) -> None:
    """Switch the model to our attention. Every later call must pass `attend`, as `hidden_states` does."""
    AttentionInterface.register(_NAME, _dispatch)
    model.set_attn_implementation({"text_config": _NAME} if is_vision_model(model.config) else _NAME)


def hidden_states(model: Any, attend: Attend, **inputs: Tensor) -> Tensor:
    """Return the final hidden states of one row of tokens, with `attend` as the attention function."""
    return model.base_model(**inputs, use_cache=False, attend=attend).last_hidden_state[0]


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **kwargs: Any
) -> tuple[Tensor, None]:
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else window_of(module.config, module.layer_idx)
    scale = kwargs.get("scaling") or key.shape[-1] ** -0.5
    return attend(module.layer_idx, query, key, value, scale, window or 0), None


def window_of(config: Any, layer: int) -> int | None:
    """Return a layer's sliding window, or None. Some models apply it only through their mask, which we do not use."""
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[layer] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None
