"""The hooks that make a transformers model mix its tokens through a `TokenMixer`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from nemo_rl.models.experts.routing import Routing
from nemo_rl.models.families import family_of
from nemo_rl.models.huggingface import decoder_layers, is_multimodal, text_body
from nemo_rl.models.mixing.interface import AttentionRule, TokenMixer, Visibility
from nemo_rl.models.mixing.recurrent_layers import FORWARD_PASSES

_NAME = "nemo_rl"


def use_token_mixer(model: Any) -> None:
    """Change the model so that every later call must pass `token_mixer`, as `hidden_states` does."""
    AttentionInterface.register(_NAME, _attend)
    model.set_attn_implementation({"text_config": _NAME} if is_multimodal(model.config) else _NAME)
    recurrent = family_of(model.config).recurrent_layer
    for layer in decoder_layers(model):
        for module in layer.children():
            if recurrent and type(module).__name__ == recurrent.class_name:
                module.forward = partial(_recurrent_forward, module, FORWARD_PASSES[recurrent.kind])
                layer.forward = partial(_handing_over_the_mixer, layer.forward, module)
            # Llama 4 would scale a query by its place in the row, so `_attend` does it by its place in its sequence.
            if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
                vars(module).update(attn_temperature_tuning=False, scales_queries_by_position=True)


def hidden_states(model: Any, mixer: TokenMixer, routing: Routing | None = None, **inputs: Any) -> Tensor:
    """Return the final hidden states of one row of tokens."""
    if routing:
        inputs["routing"] = routing
    return text_body(model)(**inputs, use_cache=False, token_mixer=mixer).last_hidden_state[0]


def visibility_of(config: Any, layer: int) -> Visibility:
    """Return which tokens a layer attends to. Models say so through their masks, which we do not use."""
    kinds = getattr(config, "layer_types", None)
    kind = kinds[layer] if kinds else "sliding_attention"
    if kind == "chunked_attention":
        return Visibility(chunk=config.attention_chunk_size or 0)
    window = getattr(config, "sliding_window", None) if kind == "sliding_attention" else None
    return Visibility(window=window or 0, whole_images=kind in family_of(config).whole_images(config))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, token_mixer: TokenMixer, **kwargs: Any
) -> tuple[Tensor, None]:
    """An attention function as transformers calls it."""
    visibility = visibility_of(module.config, module.layer_idx)
    if "sliding_window" in kwargs:
        visibility = visibility._replace(window=kwargs["sliding_window"] or 0)
    if getattr(module, "scales_queries_by_position", False):
        steps = torch.floor((token_mixer.positions.float() + 1) / module.floor_scale)
        query = (query * (1 + module.attn_scale * steps.log1p())[:, None]).to(query.dtype)
    rule = AttentionRule(
        scale=kwargs.get("scaling") or key.shape[-1] ** -0.5,
        visibility=visibility,
        cap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux"),
    )
    return attend_by_head(token_mixer, module.layer_idx, query, key, value, rule)[None], None


def attend_by_head(
    mixer: TokenMixer, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule
) -> Tensor:
    """Attend with states in transformers' shape of [1, heads, tokens, size]. The output is [tokens, heads, size]."""
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return mixer.attend(layer, query, key, value, rule)


def _handing_over_the_mixer(layer_forward: Callable[..., Tensor], module: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Run a decoder layer. Not all of them pass their keyword arguments on to a recurrent module."""
    module.token_mixer = kwargs["token_mixer"]
    try:
        return layer_forward(*args, **kwargs)
    finally:
        del module.token_mixer


def _recurrent_forward(module: Any, forward: Callable[..., Tensor], hidden_states: Tensor, **unused: Any) -> Tensor:
    return forward(module, module.token_mixer, hidden_states.squeeze(0))[None]
