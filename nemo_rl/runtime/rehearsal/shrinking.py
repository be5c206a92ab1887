"""Shrinking a transformers config to a few million weights, apart from its vocabulary.

The result has one layer of each kind, and the same ratios of heads and the same routing. The rules go by the names of
the settings, which most families share, so a new family usually needs none of its own.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from nemo_rl.models.families import Family, family_of
from nemo_rl.models.unused_tensors import remove_mtp_layers

_HEAD_SIZE = 32  # the smallest that vLLM's attention takes on a GPU
_NARROW_HEAD_SIZE = 8
_HIDDEN_SIZE = 64
_WIDE = 256  # past this hidden size, the embeddings would take most of a rehearsal's time
_FEED_FORWARD_SIZE = 32
_FEWEST_LAYERS = 2  # one for each pipeline stage

# Settings that are lowered to these values. Windows, chunks and caps must be small to matter in a short sample.
_LIMITS = {
    "sliding_window": 8,
    "attention_chunk_size": 32,
    "floor_scale": 16,
    "chunk_size": 16,
    "attn_logit_softcapping": 1.0,
    "ssm_state_size": 16,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "moe_latent_size": 32,
    "hidden_size_per_layer_input": 8,
}
_FEED_FORWARD = re.compile(r"intermediate_size|^n_inner$|^ffn_dim$|ffn_hidden_size$")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts")

# The ways in which a config tells its layers apart, besides a list with an entry for each.
_LAYER_NUMBERS = (
    "mlp_only_layers",
    "moe_layers",
    "full_attn_idxs",
    "fullatt_block_indexes",
    "deepstack_visual_indexes",
)
_FIRST_LAYERS = ("first_k_dense_replace", "num_dense_layers", "max_window_layers")
_LAST_LAYERS = ("num_kv_shared_layers",)
_LAYER_PERIODS = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq")

_TOWER_WIDTHS = ("projector_input_dim", "projector_output_dim", "vision_output_dim", "output_proj_dims")


class _Settings:
    """One config's settings, by their usual names whatever the config calls them. An absent one reads as None."""

    def __init__(self, values: dict[str, Any], config: Any) -> None:
        self.values = values
        self._own_names = config.attribute_map

    def __getitem__(self, name: str) -> Any:
        return self.values.get(self._own_names.get(name, name))

    def change(self, name: str, value: Any) -> None:
        """Change a setting, unless the config lacks it or has it switched off."""
        if self[name]:
            self.values[self._own_names.get(name, name)] = value

    def first_of(self, names: tuple[str, ...]) -> Any:
        return next((self[name] for name in names if self[name]), None)

    def numbers(self) -> Iterator[tuple[str, int]]:
        """Yield the settings that are whole numbers above 0."""
        for name, value in list(self.values.items()):
            if type(value) is int and value > 0:
                yield name, value


def shrunken(config: Any, ranks: int, *, on_gpus: bool) -> Any:
    """Return a small config of the same architecture, whose heads divide among this many workers."""
    values = config.to_dict()
    text_config = config.get_text_config()
    parts = {name: getattr(config, name) for name in config.sub_configs if getattr(config, name, None)}
    text_values = next((values[name] for name, part in parts.items() if part is text_config), values)
    text = _Settings(text_values, text_config)

    _shrink_layers(text, text_config.num_hidden_layers)
    _shrink_attention(text, ranks, on_gpus)
    _shrink_recurrent_heads(text, family_of(config), ranks)
    _shrink_feed_forward(text)
    _shrink_experts(text)
    for name, limit in _LIMITS.items():
        text.change(name, min(text[name] or limit, limit))
    for name, part in parts.items():
        if part is not text_config:
            _shrink_tower(_Settings(values[name], part), text["hidden_size"])

    small = type(config).from_dict(values)
    remove_mtp_layers(small)
    return small


def _shrink_layers(settings: _Settings, count: int) -> None:
    """Keep the first layer of each kind, and renumber all that refers to layers."""
    lists = {
        name: value
        for name, value in settings.values.items()
        if "layer" in name and name not in _LAYER_NUMBERS and isinstance(value, list) and len(value) == count
    }
    overrides = {int(layer): own for layer, own in (settings["per_layer_config"] or {}).items()}
    periods = [settings[name] for name in _LAYER_PERIODS if isinstance(settings[name], int)]

    first_of_kind: dict[str, int] = {}
    for layer in range(count):
        kind = [entries[layer] for entries in lists.values()]
        kind += [layer in (settings[name] or ()) for name in _LAYER_NUMBERS]
        kind += [layer < (settings[name] or 0) for name in _FIRST_LAYERS]
        kind += [layer >= count - (settings[name] or 0) for name in _LAST_LAYERS]
        kind += [layer % period for period in periods]
        first_of_kind.setdefault(repr([kind, overrides.get(layer)]), layer)

    kept: list[int] = []
    for layer in first_of_kind.values():
        # A model works out some kinds from a layer's number, so the layers before it fill up its period.
        fillers = (layer - len(kept)) % math.lcm(*periods)
        kept += range(layer - fillers, layer + 1)
    if len(kept) < _FEWEST_LAYERS:
        kept = list(range(min(count, _FEWEST_LAYERS)))

    for name, entries in lists.items():
        settings.change(name, [entries[layer] for layer in kept])
    for name in _LAYER_NUMBERS:
        settings.change(name, [new for new, layer in enumerate(kept) if layer in (settings[name] or ())])
    for name in _FIRST_LAYERS:
        settings.change(name, sum(layer < (settings[name] or 0) for layer in kept))
    for name in _LAST_LAYERS:
        settings.change(name, sum(layer >= count - (settings[name] or 0) for layer in kept))
    settings.change(
        "per_layer_config", {new: dict(overrides[layer]) for new, layer in enumerate(kept) if layer in overrides}
    )
    settings.change("num_hidden_layers", len(kept))
    settings.change("depth", len(kept))


def _shrink_attention(text: _Settings, ranks: int, on_gpus: bool) -> None:
    """Shrink the heads and the hidden size, and keep the number of heads for each key head."""
    real_heads = text["num_attention_heads"]
    if not real_heads:  # the model has no attention
        text.change("hidden_size", _HIDDEN_SIZE)
        return
    real_key_heads = text["num_key_value_heads"] or real_heads
    real_head_size = text["head_dim"]
    ratio = real_heads // real_key_heads
    key_heads = _fewest_key_heads(ratio, ranks)
    # Without a head size of its own, a model's hidden size grows with its heads.
    is_wide = not real_head_size and key_heads * ratio * _HEAD_SIZE > _WIDE
    if ranks == 1 and ((is_wide and on_gpus) or real_key_heads == 1):
        key_heads = 1
    heads = key_heads * ratio

    if real_head_size:
        multiple = math.lcm(heads, 16)  # some configs insist that the heads divide the hidden size
        text.change("hidden_size", math.ceil(_HIDDEN_SIZE / multiple) * multiple)
    elif is_wide and not on_gpus:
        text.change("hidden_size", heads * _NARROW_HEAD_SIZE)
    else:
        text.change("hidden_size", heads * _HEAD_SIZE)
    text.change("num_attention_heads", heads)
    text.change("num_key_value_heads", key_heads)
    _shrink_head_sizes(text)

    # Some layers may have wider heads, and fewer key heads, than the others.
    def fewer_key_heads(real: int) -> int:
        return max(1, real * key_heads // real_key_heads)

    text.change("global_head_dim", 2 * _HEAD_SIZE)
    text.change("num_global_key_value_heads", fewer_key_heads(text["num_global_key_value_heads"] or 0))
    for own in (text["per_layer_config"] or {}).values():
        if "head_dim" in own:
            own["head_dim"] = _HEAD_SIZE if own["head_dim"] == real_head_size else 2 * _HEAD_SIZE
        if "num_key_value_heads" in own:
            own["num_key_value_heads"] = fewer_key_heads(own["num_key_value_heads"])


def _fewest_key_heads(heads_per_key_head: int, ranks: int) -> int:
    """Return an even number of key heads whose heads divide among the ranks."""
    return math.lcm(2, ranks // math.gcd(ranks, heads_per_key_head))


def _shrink_head_sizes(text: _Settings) -> None:
    """Give every kind of head the smallest size, and fit the rotary embedding's lists to it."""
    for name, _ in text.numbers():
        if name.endswith("head_dim"):
            text.change(name, _HEAD_SIZE)
    text.change("qk_head_dim", 2 * _HEAD_SIZE)  # latent attention joins a rotated part and a plain one

    rope = text["rope_parameters"] or {}
    frequencies = int(_HEAD_SIZE * rope.get("partial_rotary_factor", 1.0)) // 2
    if sections := rope.get("mrope_section"):
        later = [max(1, section * frequencies // sum(sections)) for section in sections[1:]]
        rope["mrope_section"] = [frequencies - sum(later), *later]
    for name in ("short_factor", "long_factor"):
        if name in rope:
            rope[name] = rope[name][:frequencies]


def _shrink_recurrent_heads(text: _Settings, family: Family, ranks: int) -> None:
    layer = family.recurrent_layer
    if not (layer and layer.heads and layer.key_heads):
        return
    ratio = text[layer.heads] // text[layer.key_heads]
    key_heads = _fewest_key_heads(ratio, ranks)
    text.change(layer.key_heads, key_heads)
    text.change(layer.heads, key_heads * ratio)


def _shrink_feed_forward(text: _Settings) -> None:
    """Shrink the widths of dense layers, experts and shared experts. Those that differ still do."""
    widths = {name: value for name, value in text.numbers() if _FEED_FORWARD.search(name)}
    in_order = sorted(set(widths.values()))
    for name, width in widths.items():
        text.change(name, _FEED_FORWARD_SIZE * (2 * in_order.index(width) + 1))


def _shrink_experts(text: _Settings) -> None:
    """Keep the experts per token, and leave the router as many again to pass over, in each of at most two groups."""
    experts = text.first_of(_EXPERTS)
    per_token = text.first_of(_EXPERTS_PER_TOKEN)
    if not (isinstance(experts, int) and isinstance(per_token, int)):
        return
    groups = min(text["n_group"] or 1, 2)
    text.change("topk_group", groups if text["topk_group"] == text["n_group"] else 1)
    text.change("n_group", groups)
    for name in _EXPERTS:
        text.change(name, min(experts, 2 * max(per_token, 2) * groups))


def _shrink_tower(tower: _Settings, text_width: int) -> None:
    """Shrink an encoder of images or sound. Its patches stay as they are, because the processor counts on them."""
    _shrink_layers(tower, tower.first_of(("num_hidden_layers", "depth")) or 0)
    # Where there is an `embed_dim`, that is the tower's own width, and `hidden_size` is that of its output.
    tower.change("hidden_size", text_width if tower["embed_dim"] else _HIDDEN_SIZE)
    tower.change("out_hidden_size", text_width)
    for name in ("embed_dim", *_TOWER_WIDTHS):
        tower.change(name, _HIDDEN_SIZE)
    tower.change("intermediate_size", 4 * _HIDDEN_SIZE)
    for name in ("num_attention_heads", "num_key_value_heads", "num_heads"):
        tower.change(name, _HIDDEN_SIZE // _HEAD_SIZE)
    for name in ("head_dim", "global_head_dim"):
        tower.change(name, _HEAD_SIZE)
