"""Giving the modules of a transformers model their fused forward passes.

The modules keep their weights and their names. A model of no listed family stays as it is, because only the tests of a
family show that these formulas are its own.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from nemo_rl.models.families import family_of, is_listed
from nemo_rl.models.families.family import Family, PlainAttention
from nemo_rl.models.fused.kernels import Activation, Kernels, kernels
from nemo_rl.models.fused.linear import is_plain, lay_side_by_side, project
from nemo_rl.models.fused.operations import gated, rms_norm, rotate
from nemo_rl.models.huggingface import text_body
from nemo_rl.models.mixing.hook import visibility_of
from nemo_rl.models.mixing.interface import AttentionRule, TokenMixer

_QUERY_KEY_VALUE = ("q_proj", "k_proj", "v_proj")


def use_fused_layers(model: Any, *, compiled: bool, with_attention: bool) -> None:
    """Fuse the norms and the feed-forward blocks. `with_attention` is for a model that has a `TokenMixer`."""
    config = model.config.get_text_config()
    family = family_of(config)
    own_kernels = kernels(compiled)
    for module in _modules(model):
        if _is_norm(module):
            eps = getattr(module, "variance_epsilon", None) or module.eps
            module.forward = partial(_norm, module, family.norm_offset, eps, own_kernels)
        elif _is_feed_forward(module, family, config):
            module.forward = partial(_feed_forward, module, family.feed_forward, _activation(config), own_kernels)
        elif with_attention and family.attention and _is_attention(module, family):
            module.forward = partial(_attention, module, family.attention, _rule(module), own_kernels)


def join_weights(model: Any) -> None:
    """Lay out the weights that share an input so that one product serves them. They must not have been set yet."""
    config = model.config.get_text_config()
    family = family_of(config)
    for module in _modules(model):
        if _is_feed_forward(module, family, config):
            layers = [getattr(module, name) for name in family.feed_forward[:2]]
        elif _is_attention(module, family):
            layers = [getattr(module, name) for name in _QUERY_KEY_VALUE]
        else:
            continue
        if all(map(is_plain, layers)):
            lay_side_by_side([layer.weight for layer in layers])


def _modules(model: Any) -> Iterator[Any]:
    """Yield those modules of the language model whose code is transformers' own, and which no plugin has patched."""
    if not is_listed(model.config.get_text_config()):
        return
    for module in text_body(model).modules():
        if all(code.__module__.startswith("transformers.") for code in (type(module), type(module).forward)):
            yield module


def _is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("RMSNorm") and getattr(module, "weight", None) is not None


def _is_feed_forward(module: nn.Module, family: Family, config: Any) -> bool:
    has_layers = all(hasattr(module, name) for name in family.feed_forward)
    return type(module).__name__.endswith("MLP") and has_layers and _activation(config) in get_args(Activation)


def _is_attention(module: nn.Module, family: Family) -> bool:
    return family.attention is not None and type(module).__name__.endswith("Attention")


def _activation(config: Any) -> Any:
    return getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu")


def _rule(attention: Any) -> AttentionRule:
    visibility = visibility_of(attention.config, attention.layer_idx)
    if hasattr(attention, "sliding_window"):
        visibility = visibility._replace(window=attention.sliding_window or 0)
    return AttentionRule(attention.scaling, visibility)


def _norm(module: Any, offset: float, eps: float, kernels: Kernels, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, module.weight, offset, eps, kernels)


def _feed_forward(
    module: Any, names: tuple[str, str, str], activation: Activation, kernels: Kernels, hidden: Tensor
) -> Tensor:
    gate, up, down = (getattr(module, name) for name in names)
    projected = project(hidden.flatten(0, -2), [gate, up])
    return down(gated(projected, activation, kernels)).view_as(hidden)


def _attention(
    module: Any,
    form: PlainAttention,
    rule: AttentionRule,
    kernels: Kernels,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *,
    token_mixer: TokenMixer,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Attend over one row of [1, tokens, width]. Like transformers' module, it also returns attention weights: None."""
    layers = [getattr(module, name) for name in _QUERY_KEY_VALUE]
    projected = project(hidden_states.squeeze(0), layers)
    heads = [states.view(len(states), -1, module.head_dim) for states in projected]
    if len(heads) == 1:
        counts = [layer.weight.shape[0] // module.head_dim for layer in layers]
        heads = list(heads[0].split_with_sizes(counts, dim=1))
    query, key, value = heads
    if torch.is_grad_enabled():  # attention saves it, and a view would keep the joined product's queries and keys too
        value = value.contiguous()
    gate = None
    if form.has_output_gate:  # each head's queries are followed by its gates
        query, gate = query.unflatten(1, (-1, 2)).unbind(2)
    if hasattr(module, form.query_norm):
        query = getattr(module, form.query_norm)(query)
        key = getattr(module, form.key_norm)(key)

    cos, sin = _angles(*position_embeddings, repeated=form.repeats_angles)
    query = rotate(query, cos, sin, kernels)
    key = rotate(key, cos, sin, kernels)

    if form.cap:
        rule = rule._replace(cap=getattr(module, form.cap))
    if form.sinks:
        rule = rule._replace(sinks=getattr(module, form.sinks))
    output = token_mixer.attend(module.layer_idx, query, key, value, rule).flatten(1)
    if gate is not None:
        output = output * gate.flatten(1).sigmoid()
    return getattr(module, form.output)(output).unsqueeze(0), None


def _angles(cos: Tensor, sin: Tensor, *, repeated: bool) -> tuple[Tensor, Tensor]:
    """Return RoPE's cosines and sines as `rotate` takes them. They are kept on `cos`, which the next layers get too."""
    if "angles" not in vars(cos):
        count = cos.shape[-1] // 2 if repeated else cos.shape[-1]
        vars(cos)["angles"] = tuple(each[0, :, None, :count].clone() for each in (cos, sin))
    return vars(cos)["angles"]
