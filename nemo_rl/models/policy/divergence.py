"""The exact KL divergence from another model on the same ranks, without ever holding all the logits of either."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.models.huggingface import LogitTransform
from nemo_rl.models.policy.collectives import Group, rank, size, sum_parts
from nemo_rl.models.policy.vocabulary import BLOCK_LOGITS


class Projection(NamedTuple):
    """From states to the logits of this rank's share of the vocabulary."""

    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform
    temperature: float

    def __call__(self, states: Tensor) -> Tensor:
        return self.transform(F.linear(states, self.weight, self.bias), self.temperature)


class Anchor:
    """A model's distributions over some micro-batches, kept as what they are computed from, which is far smaller."""

    def __init__(self) -> None:
        self._states: list[Tensor] = []
        self._unread: Iterator[Tensor] = iter(())
        self._projection: Projection | None = None

    def keep(self, states: Tensor, projection: Projection) -> None:
        """Take the next micro-batch's."""
        self._states.append(states.cpu())
        if self._projection is None:  # a copy, because FSDP and offloading free the weight's memory
            self._projection = projection._replace(
                weight=projection.weight.clone(), bias=None if projection.bias is None else projection.bias.clone()
            )

    def from_the_start(self) -> "Anchor":
        """fp16 may run an update again, at a lower scale."""
        self._unread = iter(self._states)
        return self

    def divergence(self, states: Tensor, ours: Projection, group: Group) -> Tensor:
        """KL(ours || the anchor's) at each state of the next micro-batch."""
        theirs, their_states = self._projection, next(self._unread).to(states.device)
        assert theirs
        height = max(128, BLOCK_LOGITS[states.device.type] // len(ours.weight))
        starts = range(0, max(1, len(states)), height)  # with no token, the weight still needs a gradient
        parts = [
            checkpoint(_on_this_rank, states[rows], ours, their_states[rows], theirs, use_reentrant=False)
            for rows in (slice(start, start + height) for start in starts)
        ]
        own = torch.cat(parts, dim=1)
        slots = F.pad(own[None], (0, 0, 0, 0, rank(group), size(group) - 1 - rank(group)))
        within, our_sums, their_sums = sum_parts(slots, group).unbind(1)
        # The chain rule of divergences: that within each rank's tokens, and that between the ranks' shares.
        our_shares, their_shares = our_sums.log_softmax(0), their_sums.log_softmax(0)
        return (our_shares.exp() * (within + our_shares - their_shares)).sum(0)


def _on_this_rank(states: Tensor, ours: Projection, their_states: Tensor, theirs: Projection) -> Tensor:
    logits = ours(states)
    their_logits = theirs(their_states)[:, : logits.shape[1]]  # a larger model may pad its vocabulary further
    logprobs = logits.log_softmax(-1)
    within = (logprobs.exp() * (logprobs - their_logits.log_softmax(-1))).sum(-1)
    return torch.stack([within, logits.logsumexp(-1), their_logits.logsumexp(-1)])
