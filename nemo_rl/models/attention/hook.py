"""Running a transformers model with attention of our own."""

from typing import Any, Protocol

from torch import Tensor
from transformers import AttentionInterface

from nemo_rl.models.huggingface import is_vision_model

_NAME = "nemo_rl"


class Attend(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size]. A window of 0 is unbounded."""


def use_our_attention(model: Any) -> None:
    """From now on, this model must be run through `hidden_states`."""
    AttentionInterface.register(_NAME, _dispatch)
    model.set_attn_implementation({"text_config": _NAME} if is_vision_model(model.config) else _NAME)


def hidden_states(model: Any, attend: Attend, **inputs: Tensor) -> Tensor:
    """The last layer's output for one row of tokens, which see each other as `attend` decides."""
    return model.base_model(**inputs, use_cache=False, attend=attend).last_hidden_state[0]


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **kwargs: Any
) -> tuple[Tensor, None]:
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else window_of(module.config, module.layer_idx)
    scale = kwargs.get("scaling") or key.shape[-1] ** -0.5
    return attend(module.layer_idx, query, key, value, scale, window or 0), None


def window_of(config: Any, layer: int) -> int | None:
    """Some models tell only their mask, which we do not use, about the window."""
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[layer] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None
