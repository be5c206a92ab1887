"""Block-sparse attention from plain matrix products: a tile of queries meets only the keys that some of them see."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.attention.prefix_tree import PrefixTree

# Queries in a tile. On a CPU their scores stay in the cache, and on a GPU they are worth a launch.
_HEIGHT = {"cpu": 128, "cuda": 512}
_KEY_STEP = 32  # oneDNN generates code for each new shape


class Tile(NamedTuple):
    queries: slice
    keys: Tensor
    bias: Tensor  # -inf where a query does not see one of the last keys. All see those before


def cut_into_tiles(tree: PrefixTree, window: int, device: torch.device) -> list[Tile]:
    ends, places, tiles = tree.ends(), torch.arange(len(tree.tokens)), []
    for queries in places.split(_HEIGHT[device.type]):
        start, stop = int(queries[0]), int(queries[-1]) + 1
        keys = (ends[:stop] >= start).nonzero()[:, 0]
        if window:
            keys = keys[tree.positions[keys] > tree.positions[queries].min() - window]
        common = 0 if window else int(((keys < start) & (ends[keys] >= stop - 1)).sum())
        rest = keys[common:]
        seen = (rest <= queries[:, None]) & (queries[:, None] <= ends[rest])
        if window:
            seen &= tree.positions[queries, None] - tree.positions[rest] < window
        padding = 0, -len(keys) % _KEY_STEP
        bias = torch.where(F.pad(seen, padding), 0.0, -torch.inf)[:, None]
        tiles.append(Tile(slice(start, stop), F.pad(keys, padding, value=start).to(device), bias.to(device)))
    return tiles


class TiledAttention(torch.autograd.Function):
    """All tensors are [tokens, heads, size]. Scores are in fp32, as they can be far too large for half precision to
    tell apart, and the backward pass computes them again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, tiles: list[Tile]) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.settings = scale, tiles
        query, key, value = _by_key_head(query, key, value)
        scaled, key = query.float() * scale, key.float()
        output = value.new_empty(*query.shape[:-1], value.shape[-1])
        for tile in tiles:
            shares = _shares(scaled, key, tile).to(value.dtype)
            _rows(output, tile).copy_(shares @ value.index_select(1, tile.keys))
        return _by_token(output)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value), (scale, tiles) = _by_key_head(*ctx.saved_tensors), ctx.settings
        d_output = d_output.unflatten(1, (len(key), -1)).transpose(0, 1).contiguous()
        scaled, wide_key = query.float() * scale, key.float()
        d_query, d_key, d_value = torch.empty_like(query), torch.zeros_like(wide_key), wide_key.new_zeros(value.shape)
        for tile in tiles:
            shares, d_rows = _shares(scaled, wide_key, tile).to(value.dtype), _rows(d_output, tile).contiguous()
            d_shares = d_rows @ value.index_select(1, tile.keys).mT
            d_scores = torch._softmax_backward_data(d_shares, shares, -1, shares.dtype)
            _rows(d_query, tile).copy_(d_scores @ key.index_select(1, tile.keys))
            d_key.index_add_(1, tile.keys, (d_scores.mT @ _rows(query, tile)).float())
            d_value.index_add_(1, tile.keys, (shares.mT @ d_rows).float())
        return _by_token(d_query.mul_(scale)), d_key.mul_(scale).transpose(0, 1), d_value.transpose(0, 1), None, None


def _shares(query: Tensor, key: Tensor, tile: Tile) -> Tensor:
    scores = _rows(query, tile) @ key.index_select(1, tile.keys).mT
    scores.unflatten(1, (len(tile.bias), -1))[..., -tile.bias.shape[-1] :].add_(tile.bias)
    return scores.softmax(-1)


def _by_key_head(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Queries become [key heads, tokens, their heads, size], so that one product serves all that share a key."""
    return [states.transpose(0, 1).contiguous() for states in (query.unflatten(1, (key.shape[1], -1)), key, value)]


def _by_token(states: Tensor) -> Tensor:
    return states.transpose(0, 1).flatten(1, 2)


def _rows(states: Tensor, tile: Tile) -> Tensor:
    return states[:, tile.queries].flatten(1, 2)
