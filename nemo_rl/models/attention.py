"""Running a transformers model with attention of our own."""

from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from nemo_rl.models.huggingface import sees
from nemo_rl.models.prefix_tree import PrefixTree
from nemo_rl.models.recompute import with_recipe

_NAME = "nemo_rl"


class Attend(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size]. A window of 0 is unbounded."""


def use_our_attention(model: Any) -> None:
    """From now on, this model must be run through `hidden_states`."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length, and branches have any
    AttentionInterface.register(_NAME, _dispatch)
    model.set_attn_implementation({"text_config": _NAME} if sees(model.config) else _NAME)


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


class TreeAttention:
    """Each branch attends to its own path alone, so no work goes into pairs of unrelated tokens."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        paths = [tree.paths[sequence] for sequence, _ in tree.branches]
        self._query_lengths = [length for _, length in tree.branches]
        self._key_lengths = [len(path) for path in paths]
        self._paths = torch.cat(paths).to(device)
        self._masks: dict[tuple[int, int, int], Tensor] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        queries = map(_heads_first, query[0].transpose(0, 1).split(self._query_lengths))
        outputs = [
            F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True, **self._masking(q, k, window))
            for q, k, v in zip(queries, self._along_paths(key), self._along_paths(value), strict=True)
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

    def _along_paths(self, states: Tensor) -> list[Tensor]:
        """Each path gets a copy of what it shares, which the backward pass gathers again instead of keeping."""
        row = states[0].transpose(0, 1)
        pieces = zip(
            *(t.split(self._key_lengths) for t in (row.index_select(0, self._paths), self._paths)), strict=True
        )
        return [with_recipe(_heads_first(piece), partial(_gather, row.detach(), path)) for piece, path in pieces]

    def _masking(self, query: Tensor, key: Tensor, window: int) -> dict[str, Any]:
        queries, keys = query.shape[2], key.shape[2]
        if not 0 < window < keys:
            if queries == keys:
                return {"is_causal": True}
            if query.is_cuda:  # a mask that is a tensor would rule out the flash kernel
                return {"attn_mask": causal_lower_right(queries, keys)}
        if (queries, keys, window) not in self._masks:
            age = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
            hidden = (age < 0) | (age >= (window or keys))
            self._masks[queries, keys, window] = torch.where(hidden, -torch.inf, 0.0).to(query)
        return {"attn_mask": self._masks[queries, keys, window]}


def _heads_first(row: Tensor) -> Tensor:
    return row.transpose(0, 1)[None]


def _gather(row: Tensor, path: Tensor) -> Tensor:
    return _heads_first(row.index_select(0, path))
