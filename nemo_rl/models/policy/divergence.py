"""The exact KL divergence from another model on the same ranks, computed without holding either's full logits."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.models.huggingface import LogitTransform
from nemo_rl.models.policy.collectives import Group, rank, size, sum_parts
from nemo_rl.models.policy.vocabulary import BLOCK_LOGITS
from nemo_rl.upload import upload


class Projection(NamedTuple):
    """A model's output layer: it maps hidden states to the logits of this rank's share of the vocabulary."""

    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform
    temperature: float

    def __call__(self, states: Tensor) -> Tensor:
        return self.transform(F.linear(states, self.weight, self.bias), self.temperature)


class ReferenceStates:
    """The final hidden states of a reference or teacher model on some micro-batches, with its output layer.

    They define its next-token distributions, and are far smaller than its logits.
    """

    def __init__(self) -> None:
        self._states: list[Tensor] = []
        self._unread: Iterator[Tensor] = iter(())
        self._projection: Projection | None = None

    def keep(self, states: Tensor, projection: Projection) -> None:
        """Store the hidden states of the next micro-batch."""
        # Only a later copy on the same stream reads them, so the CPU need not wait for this one.
        self._states.append(states.to("cpu", non_blocking=True))
        if self._projection is None:  # a copy, because FSDP and offloading free the weight's memory
            self._projection = projection._replace(
                weight=projection.weight.clone(), bias=None if projection.bias is None else projection.bias.clone()
            )

    def rewind(self) -> "ReferenceStates":
        """Go back to the first micro-batch. In fp16, an update may run again with a lower loss scale."""
        self._unread = iter(self._states)
        return self

    def divergence(self, states: Tensor, ours: Projection, group: Group) -> Tensor:
        """Return KL(ours || the stored model's) at each hidden state of the next micro-batch."""
        theirs = self._projection
        their_states = upload(next(self._unread), states.device)
        assert theirs
        height = max(128, BLOCK_LOGITS[states.device.type] // len(ours.weight))
        starts = range(0, max(1, len(states)), height)  # even with no tokens, the weight needs a gradient
        parts = []
        for start in starts:
            rows = slice(start, start + height)
            parts.append(checkpoint(_local_kl, states[rows], ours, their_states[rows], theirs, use_reentrant=False))
        own = torch.cat(parts, dim=1)
        # Each rank fills its own slot and leaves zeros in the others, so the sum gathers them.
        slots = F.pad(own[None], (0, 0, 0, 0, rank(group), size(group) - 1 - rank(group)))
        within, our_sums, their_sums = sum_parts(slots, group).unbind(1)
        # The chain rule of KL: the divergence within each vocabulary shard, plus that between the shards' masses.
        our_shares = our_sums.log_softmax(0)
        their_shares = their_sums.log_softmax(0)
        return (our_shares.exp() * (within + our_shares - their_shares)).sum(0)


def _local_kl(states: Tensor, ours: Projection, their_states: Tensor, theirs: Projection) -> Tensor:
    """Return the KL divergence within this rank's vocabulary shard, and both models' log-sum-exp over that shard."""
    logits = ours(states)
    their_logits = theirs(their_states)[:, : logits.shape[1]]  # a larger model may pad its vocabulary further
    logprobs = logits.log_softmax(-1)
    within = (logprobs.exp() * (logprobs - their_logits.log_softmax(-1))).sum(-1)
    return torch.stack([within, logits.logsumexp(-1), their_logits.logsumexp(-1)])
