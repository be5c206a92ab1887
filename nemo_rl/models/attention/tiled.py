"""Block-sparse attention from plain matrix products, for devices and dtypes that have no FlashAttention kernel.

Each tile of queries is multiplied only with the keys that at least one of its queries sees.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.attention.prefix_tree import PrefixTree

# On a CPU a tile's scores should fit in the cache. On a GPU a tile should be worth a kernel launch.
_TILE_QUERIES = {"cpu": 128, "cuda": 512}
_KEY_MULTIPLE = 32  # oneDNN generates code for each new shape, so key counts are rounded up


class Tile(NamedTuple):
    """Consecutive queries, and the keys that at least one of them sees."""

    queries: slice
    keys: Tensor
    bias: Tensor  # The additive mask for the last keys. Every query sees the keys before those.


def cut_into_tiles(tree: PrefixTree, window: int, device: torch.device) -> list[Tile]:
    """Split a tree's queries into tiles. A `window` of 0 means no sliding window."""
    ends = tree.ends()
    indices = torch.arange(len(tree.tokens))
    tiles = []
    for queries in indices.split(_TILE_QUERIES[device.type]):
        start = int(queries[0])
        stop = int(queries[-1]) + 1
        keys = (ends[:stop] >= start).nonzero()[:, 0]
        if window:
            keys = keys[tree.positions[keys] > tree.positions[queries].min() - window]
        # The first keys are visible to every query of the tile, and so need no mask.
        common = 0 if window else int(((keys < start) & (ends[keys] >= stop - 1)).sum())
        rest = keys[common:]
        visible = (rest <= queries[:, None]) & (queries[:, None] <= ends[rest])
        if window:
            visible &= tree.positions[queries, None] - tree.positions[rest] < window
        padding = 0, -len(keys) % _KEY_MULTIPLE
        bias = torch.where(F.pad(visible, padding), 0.0, -torch.inf)[:, None]
        tiles.append(Tile(slice(start, stop), F.pad(keys, padding, value=start).to(device), bias.to(device)))
    return tiles


class TiledAttention(torch.autograd.Function):
    """Attention over tiles. All tensors are [tokens, heads, size].

    Scores are computed in fp32, because they can be too large for half precision to tell them apart. The backward pass
    recomputes them.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, tiles: list[Tile]) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.settings = scale, tiles
        query, key, value = _by_key_head(query, key, value)
        scaled = query.float() * scale
        key = key.float()
        output = value.new_empty(*query.shape[:-1], value.shape[-1])
        for tile in tiles:
            probs = _attention_probs(scaled, key, tile).to(value.dtype)
            _tile_rows(output, tile).copy_(probs @ value.index_select(1, tile.keys))
        return _by_token(output)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = _by_key_head(*ctx.saved_tensors)
        scale, tiles = ctx.settings
        d_output = d_output.unflatten(1, (len(key), -1)).transpose(0, 1).contiguous()
        scaled = query.float() * scale
        key_fp32 = key.float()
        d_query = torch.empty_like(query)
        d_key = torch.zeros_like(key_fp32)
        d_value = key_fp32.new_zeros(value.shape)
        for tile in tiles:
            probs = _attention_probs(scaled, key_fp32, tile).to(value.dtype)
            d_rows = _tile_rows(d_output, tile).contiguous()
            d_probs = d_rows @ value.index_select(1, tile.keys).mT
            d_scores = torch._softmax_backward_data(d_probs, probs, -1, probs.dtype)
            _tile_rows(d_query, tile).copy_(d_scores @ key.index_select(1, tile.keys))
            d_key.index_add_(1, tile.keys, (d_scores.mT @ _tile_rows(query, tile)).float())
            d_value.index_add_(1, tile.keys, (probs.mT @ d_rows).float())
        return _by_token(d_query.mul_(scale)), d_key.mul_(scale).transpose(0, 1), d_value.transpose(0, 1), None, None


def _attention_probs(query: Tensor, key: Tensor, tile: Tile) -> Tensor:
    scores = _tile_rows(query, tile) @ key.index_select(1, tile.keys).mT
    scores.unflatten(1, (len(tile.bias), -1))[..., -tile.bias.shape[-1] :].add_(tile.bias)
    return scores.softmax(-1)


def _by_key_head(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Put key heads first.

    Queries become [key heads, tokens, queries per key head, size], for one product per key head.
    """
    return [states.transpose(0, 1).contiguous() for states in (query.unflatten(1, (key.shape[1], -1)), key, value)]


def _by_token(states: Tensor) -> Tensor:
    return states.transpose(0, 1).flatten(1, 2)


def _tile_rows(states: Tensor, tile: Tile) -> Tensor:
    return states[:, tile.queries].flatten(1, 2)
