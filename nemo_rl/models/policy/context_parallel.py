"""Attention over a row whose tokens are dealt to ranks in turn, which balances causal work and trained tokens."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.models.attention.prefix_tree import PrefixTree
from nemo_rl.models.attention.tree import TreeAttention
from nemo_rl.models.policy.collectives import all_to_all

_TILE_SCORES = {"cpu": 1 << 22, "cuda": 1 << 27}


class Ulysses:
    """Ranks trade their tokens of all heads for all tokens of some heads."""

    def __init__(self, tree: PrefixTree, device: torch.device, group: dist.ProcessGroup) -> None:
        self._attend, self._group = TreeAttention(tree, device), group

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        ranks = self._group.size()
        if (copies := ranks // math.gcd(ranks, key.shape[1])) > 1:  # too few key heads to go round
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        query, key, value = (
            all_to_all(states[0].unflatten(0, (ranks, -1)), self._group).permute(1, 2, 0, 3).flatten(1, 2)[None]
            for states in (query, key, value)
        )
        output = self._attend(layer, query, key, value, scale, window)[0]
        parts = all_to_all(output.unflatten(0, (-1, ranks)).transpose(0, 1), self._group)
        return parts.transpose(0, 1).flatten(1, 2)[None]


class Ring:
    """Keys and values travel round the ranks, and the softmax is put together from what each stop sees."""

    def __init__(self, tree: PrefixTree, device: torch.device, group: dist.ProcessGroup) -> None:
        self._ends, self._positions, self._group = tree.ends().to(device), tree.positions.to(device), group

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        grouped = query[0].unflatten(0, (key.shape[1], -1))
        output = _RingAttention.apply(grouped, torch.cat([key[0], value[0]], -1)[:, None], self, scale, window)
        return output.flatten(0, 1).transpose(0, 1)[None]

    def stops(self, keys_and_values: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each rank's keys and values. The next are on their way while these are in use."""
        for step in range(ranks := self._group.size()):
            arriving, requests = self.send_on(keys_and_values) if step < ranks - 1 else (keys_and_values, [])
            yield (self._group.rank() - step) % ranks, keys_and_values
            keys_and_values = _awaited(arriving, requests)

    def send_on(self, tensor: Tensor) -> tuple[Tensor, list[dist.Work]]:
        group, arriving = self._group, torch.empty_like(tensor)
        moves = [(dist.isend, tensor, 1), (dist.irecv, arriving, -1)]
        steps = [dist.P2POp(op, t, group=group, group_peer=(group.rank() + d) % group.size()) for op, t, d in moves]
        return arriving, dist.batch_isend_irecv(steps)

    def tiles(self, query: Tensor, source: int, window: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some of our queries, the keys of rank `source` that any of them sees, and which pairs are hidden."""
        every, ranks = torch.arange(len(self._ends), device=query.device), self._group.size()
        ours, theirs = every[self._group.rank() :: ranks], every[source::ranks]
        height = max(16, _TILE_SCORES[query.device.type] // query[..., 0].numel())
        for start in range(0, len(ours), height):
            queries = ours[start : start + height, None]
            visible = (theirs <= queries) & (queries <= self._ends[theirs])
            if window:
                visible &= self._positions[queries] - self._positions[theirs] < window
            if len(keys := visible.any(0).nonzero()[:, 0]):
                yield slice(start, start + height), keys, ~visible[:, keys]


class _RingAttention(torch.autograd.Function):
    """Queries are [key heads, queries per key head, tokens, size]. Scores are in fp32, and are never kept."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, own: Tensor, ring: Ring, scale: float, window: int) -> Tensor:
        sizes = [query.shape[-1], own.shape[-1] - query.shape[-1]]
        output = query.new_zeros(*query.shape[:-1], sizes[1], dtype=torch.float32)
        log_sum = torch.full_like(output[..., :1], torch.finfo(torch.float32).min)
        for source, block in ring.stops(own):
            for rows, keys, hidden in ring.tiles(query, source, window):
                key, value = block[:, :, keys].split(sizes, -1)
                scores = _scores(query[:, :, rows], key, scale, hidden)
                total = torch.logaddexp(log_sum[:, :, rows], scores.logsumexp(-1, keepdim=True))
                output[:, :, rows] *= (log_sum[:, :, rows] - total).exp()
                output[:, :, rows] += scores.sub_(total).exp_().to(value.dtype) @ value
                log_sum[:, :, rows] = total
        output = output.to(query.dtype)
        ctx.save_for_backward(query, own, output, log_sum)
        ctx.settings = ring, scale, window, sizes
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        (query, own, output, log_sum), (ring, scale, window, sizes) = ctx.saved_tensors, ctx.settings
        d_query, d_block = (torch.zeros(t.shape, dtype=torch.float32, device=t.device) for t in (query, own))
        mean = (d_output.float() * output).sum(-1, keepdim=True)
        for source, block in ring.stops(own.contiguous()):
            for rows, keys, hidden in ring.tiles(query, source, window):
                (key, value), q, d_rows = block[:, :, keys].split(sizes, -1), query[:, :, rows], d_output[:, :, rows]
                shares = _scores(q, key, scale, hidden).sub_(log_sum[:, :, rows]).exp_()
                d_scores = (shares * (d_rows @ value.mT - mean[:, :, rows])).mul_(scale).to(q.dtype)
                d_query[:, :, rows] += d_scores @ key
                both = torch.cat([d_scores.mT @ q, shares.to(q.dtype).mT @ d_rows], -1)
                d_block.index_add_(2, keys, both.sum(1, keepdim=True, dtype=torch.float32))
            d_block = _awaited(*ring.send_on(d_block))  # it follows its keys, and the last move brings it home
        return d_query, d_block, None, None, None


def _scores(query: Tensor, key: Tensor, scale: float, hidden: Tensor) -> Tensor:
    return (query.float() * scale @ key.float().mT).masked_fill_(hidden, -torch.inf)


def _awaited(tensor: Tensor, requests: list[dist.Work]) -> Tensor:
    for request in requests:
        request.wait()
    return tensor
