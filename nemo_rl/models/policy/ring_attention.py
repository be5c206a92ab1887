"""Ring attention over a packed row whose tokens go to the ranks round-robin."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.models.mixing.interface import AttentionRule, Visibility
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.upload import upload

_TILE_SCORES = {"cpu": 1 << 22, "cuda": 1 << 27}  # attention scores held at a time


class Ring:
    """Ring attention: keys and values pass from rank to rank, and the softmax is accumulated block by block."""

    def __init__(self, tree: PrefixTree, device: torch.device, group: dist.ProcessGroup) -> None:
        self._ends = upload(tree.ends(), device)
        self._positions = upload(tree.positions, device)
        self._group = group

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """Attend with this rank's states. They and the output are [tokens, heads, size]."""
        grouped = query.transpose(0, 1).unflatten(0, (key.shape[1], -1))
        own = torch.cat([key.transpose(0, 1), value.transpose(0, 1)], -1)[:, None]
        output = _RingAttention.apply(grouped, own, rule.sinks, self, rule._replace(sinks=None))
        return output.flatten(0, 1).transpose(0, 1)

    def circulate(self, keys_and_values: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield (source rank, its keys and values) for every rank. The next block is received while one is in use."""
        ranks = self._group.size()
        for step in range(ranks):
            is_last = step == ranks - 1
            arriving, requests = (keys_and_values, []) if is_last else self.send_to_next(keys_and_values)
            yield (self._group.rank() - step) % ranks, keys_and_values
            keys_and_values = _wait_for(arriving, requests)

    def send_to_next(self, tensor: Tensor) -> tuple[Tensor, list[dist.Work]]:
        """Start sending to the next rank and receiving from the previous one. Return the buffer and the requests."""
        group = self._group
        arriving = torch.empty_like(tensor)
        send = dist.P2POp(dist.isend, tensor, group=group, group_peer=(group.rank() + 1) % group.size())
        receive = dist.P2POp(dist.irecv, arriving, group=group, group_peer=(group.rank() - 1) % group.size())
        return arriving, dist.batch_isend_irecv([send, receive])

    def tiles(self, query: Tensor, source: int, visibility: Visibility) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield (a slice of our queries, the keys of rank `source` that any of them sees, the mask of hidden pairs)."""
        every = torch.arange(len(self._ends), device=query.device)
        ranks = self._group.size()
        ours = every[self._group.rank() :: ranks]
        theirs = every[source::ranks]
        height = max(16, _TILE_SCORES[query.device.type] // query[..., 0].numel())
        for start in range(0, len(ours), height):
            queries = ours[start : start + height, None]
            visible = (theirs <= queries) & (queries <= self._ends[theirs])
            visible &= self._positions[theirs] >= visibility.first_position(self._positions[queries])
            keys = visible.any(0).nonzero()[:, 0]
            if len(keys):
                yield slice(start, start + height), keys, ~visible[:, keys]


class _RingAttention(torch.autograd.Function):
    """The two passes of ring attention. Scores are computed in fp32, and recomputed in the backward pass.

    `query` is [key heads, queries per key head, tokens, size]. `own` is this rank's keys and values, concatenated.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, own: Tensor, sinks: Tensor | None, ring: Ring, rule: AttentionRule) -> Tensor:
        sizes = [query.shape[-1], own.shape[-1] - query.shape[-1]]
        output = query.new_zeros(*query.shape[:-1], sizes[1], dtype=torch.float32)
        log_sum = torch.full_like(output[..., :1], torch.finfo(torch.float32).min)
        if sinks is not None:
            log_sum[:] = sinks.view(*query.shape[:2], 1, 1)
        for source, block in ring.circulate(own):
            for rows, keys, hidden in ring.tiles(query, source, rule.visibility):
                key, value = block[:, :, keys].split(sizes, -1)
                scores = _scores(query[:, :, rows], key, rule, hidden)
                total = torch.logaddexp(log_sum[:, :, rows], scores.logsumexp(-1, keepdim=True))
                output[:, :, rows] *= (log_sum[:, :, rows] - total).exp()
                output[:, :, rows] += scores.sub_(total).exp_().to(value.dtype) @ value
                log_sum[:, :, rows] = total
        output = output.to(query.dtype)
        ctx.save_for_backward(query, own, sinks, output, log_sum)
        ctx.settings = ring, rule, sizes
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, own, sinks, output, log_sum = ctx.saved_tensors
        ring, rule, sizes = ctx.settings
        d_query, d_block = (torch.zeros(t.shape, dtype=torch.float32, device=t.device) for t in (query, own))
        mean = (d_output.float() * output).sum(-1, keepdim=True)
        for source, block in ring.circulate(own.contiguous()):
            for rows, keys, hidden in ring.tiles(query, source, rule.visibility):
                key, value = block[:, :, keys].split(sizes, -1)
                q = query[:, :, rows]
                d_rows = d_output[:, :, rows]
                scores = _scores(q, key, rule, hidden)
                probs = (scores - log_sum[:, :, rows]).exp_()
                d_scores = (probs * (d_rows @ value.mT - mean[:, :, rows])).mul_(rule.scale)
                if (derivative := rule.cap_derivative(scores)) is not None:
                    d_scores *= derivative
                d_scores = d_scores.to(q.dtype)
                d_query[:, :, rows] += d_scores @ key
                both = torch.cat([d_scores.mT @ q, probs.to(q.dtype).mT @ d_rows], -1)
                d_block.index_add_(2, keys, both.sum(1, keepdim=True, dtype=torch.float32))
            # The gradient travels with its keys, and the last send returns it to their owner.
            d_block = _wait_for(*ring.send_to_next(d_block))
        d_sinks = None
        if sinks is not None:
            sink_probs = (sinks.view(*query.shape[:2], 1, 1) - log_sum).exp()
            d_sinks = -(sink_probs * mean).sum((2, 3)).flatten()
        return d_query, d_block, d_sinks, None, None


def _scores(query: Tensor, key: Tensor, rule: AttentionRule, hidden: Tensor) -> Tensor:
    return rule.capped(query.float() * rule.scale @ key.float().mT).masked_fill_(hidden, -torch.inf)


def _wait_for(tensor: Tensor, requests: list[dist.Work]) -> Tensor:
    for request in requests:
        request.wait()
    return tensor
