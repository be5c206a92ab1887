"""Block-sparse attention from plain matrix products, for devices and dtypes that have no FlashAttention kernel.

Each tile of queries is multiplied only with the keys that at least one of its queries sees.
"""

import math
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.mixing.interface import AttentionRule, Visibility
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.upload import upload

# On a CPU a tile's scores should fit in the cache. On a GPU a tile should be worth a kernel launch.
_TILE_QUERIES = {"cpu": 128, "cuda": 512}
_KEY_MULTIPLE = 32  # oneDNN generates code for each new shape, so key counts are rounded up


class Tile(NamedTuple):
    """Consecutive queries, and the keys that at least one of them sees."""

    queries: slice
    keys: Tensor
    bias: Tensor  # The additive mask for the last keys. Every query sees the keys before those.


def cut_into_tiles(tree: PrefixTree, visibility: Visibility, device: torch.device) -> list[Tile]:
    """Split a tree's queries into tiles."""
    whole = tree.whole
    ends = whole.ends()
    last_keys = whole.image_ends() if visibility.whole_images else torch.arange(len(whole.tokens))
    first_positions = visibility.first_position(whole.positions)
    places = tree.places
    tiles = []
    for rows in _tile_queries(tree, _TILE_QUERIES[device.type]):
        queries = places[rows]
        first = int(queries[0])
        last = int(queries[-1])
        keys = (ends[: last_keys[last] + 1] >= first).nonzero()[:, 0]
        keys = keys[whole.positions[keys] >= first_positions[queries].min()]
        # The first keys are visible to every query of the tile, and so need no mask.
        is_local = first_positions[queries].any()
        common = 0 if is_local else int(((keys < first) & (ends[keys] >= last)).sum())
        rest = keys[common:]
        visible = (rest <= last_keys[queries, None]) & (queries[:, None] <= ends[rest])
        visible &= whole.positions[rest] >= first_positions[queries, None]
        padding = 0, -len(keys) % _KEY_MULTIPLE
        bias = torch.where(F.pad(visible, padding), 0.0, -torch.inf)[:, None]
        tiles.append(Tile(rows, upload(F.pad(keys, padding, value=first), device), upload(bias, device)))
    return tiles


def _tile_queries(tree: PrefixTree, most: int) -> list[slice]:
    """Cut the row where its branches end, if that leaves no tile small. A tile over two needs the keys of both."""
    cuts = [0]
    for end in accumulate(length for _, length in tree.branches):
        start = cuts[-1]
        if end - start >= most // 3 or end == len(tree.tokens):
            count = math.ceil((end - start) / most)
            cuts += [start + (end - start) * (index + 1) // count for index in range(count)]
    return [slice(start, stop) for start, stop in pairwise(cuts)]


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule, tiles: list[Tile]) -> Tensor:
    """Attend over tiles. All tensors are [tokens, heads, size], and the keys and values include the known tokens."""
    return _TiledAttention.apply(query, key, value, rule.sinks, rule._replace(sinks=None), tiles)


class _TiledAttention(torch.autograd.Function):
    """The two passes of tiled attention.

    Scores are computed in fp32, because they can be too large for half precision to tell them apart. The backward pass
    recomputes them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        rule: AttentionRule,
        tiles: list[Tile],
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        ctx.settings = rule, tiles
        query, key, value = _by_key_head(query, key, value)
        scaled = query.float() * rule.scale
        key = key.float()
        output = value.new_empty(*query.shape[:-1], value.shape[-1])
        for tile in tiles:
            probs, _ = softmax_with_sinks(_scores(scaled, key, rule, tile), _tile_sinks(sinks, len(key), tile))
            _tile_rows(output, tile).copy_(probs.to(value.dtype) @ value.index_select(1, tile.keys))
        return _by_token(output)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        query, key, value = _by_key_head(query, key, value)
        rule, tiles = ctx.settings
        d_output = d_output.unflatten(1, (len(key), -1)).transpose(0, 1).contiguous()
        scaled = query.float() * rule.scale
        key_fp32 = key.float()
        d_query = torch.empty_like(query)
        d_key = torch.zeros_like(key_fp32)
        d_value = key_fp32.new_zeros(value.shape)
        d_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)
        for tile in tiles:
            scores = _scores(scaled, key_fp32, rule, tile)
            probs, sink_probs = softmax_with_sinks(scores, _tile_sinks(sinks, len(key), tile))
            probs = probs.to(value.dtype)
            d_rows = _tile_rows(d_output, tile).contiguous()
            d_probs = d_rows @ value.index_select(1, tile.keys).mT
            d_scores = torch._softmax_backward_data(d_probs, probs, -1, probs.dtype)
            if d_sinks is not None and sink_probs is not None:
                per_query = sink_probs * (probs * d_probs).sum(-1, keepdim=True, dtype=torch.float32)
                d_sinks -= per_query.view(len(key), len(tile.bias), -1).sum(1).flatten()
            if (derivative := rule.cap_derivative(scores)) is not None:
                d_scores *= derivative
            _tile_rows(d_query, tile).copy_(d_scores @ key.index_select(1, tile.keys))
            d_key.index_add_(1, tile.keys, (d_scores.mT @ _tile_rows(query, tile)).float())
            d_value.index_add_(1, tile.keys, (probs.mT @ d_rows).float())
        d_query = _by_token(d_query.mul_(rule.scale))
        return d_query, d_key.mul_(rule.scale).transpose(0, 1), d_value.transpose(0, 1), d_sinks, None, None


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the probabilities of the keys, and those of the sinks if there are any."""
    if sinks is None:
        return scores.softmax(-1), None
    log_total = torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks)
    return (scores - log_total).exp_(), (sinks - log_total).exp_()


def _scores(query: Tensor, key: Tensor, rule: AttentionRule, tile: Tile) -> Tensor:
    """Return a tile's masked scores as [key heads, queries x queries per key head, keys]."""
    scores = rule.capped(_tile_rows(query, tile) @ key.index_select(1, tile.keys).mT)
    scores.unflatten(1, (len(tile.bias), -1))[..., -tile.bias.shape[-1] :].add_(tile.bias)
    return scores


def _tile_sinks(sinks: Tensor | None, key_heads: int, tile: Tile) -> Tensor | None:
    """Return the sink of each row of a tile's scores."""
    if sinks is None:
        return None
    return sinks.float().view(key_heads, -1, 1).repeat(1, len(tile.bias), 1)


def _by_key_head(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Put key heads first.

    Queries become [key heads, tokens, queries per key head, size], for one product per key head.
    """
    return [states.transpose(0, 1).contiguous() for states in (query.unflatten(1, (key.shape[1], -1)), key, value)]


def _by_token(states: Tensor) -> Tensor:
    return states.transpose(0, 1).flatten(1, 2)


def _tile_rows(states: Tensor, tile: Tile) -> Tensor:
    return states[:, tile.queries].flatten(1, 2)
