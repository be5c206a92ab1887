"""What a reference or a teacher leaves for an exact divergence, so that neither model's full logits are ever held."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.models.huggingface import LogitTransform
from nemo_rl.models.policy.collectives import Group
from nemo_rl.models.policy.divergence import Divergence
from nemo_rl.upload import upload

# The positions whose logits exist at a time. A block has collectives, so this must be the same on all tensor ranks.
BLOCK_HEIGHT = {"cpu": 128, "cuda": 512}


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

    def __init__(self, divergence: Divergence) -> None:
        self._divergence = divergence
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
        """Return the divergence from the stored model at each hidden state of the next micro-batch."""
        theirs = self._projection
        their_states = upload(next(self._unread), states.device)
        assert theirs

        def of_a_block(own_states: Tensor, other_states: Tensor) -> Tensor:
            logits = ours(own_states)
            their_logits = theirs(other_states)[:, : logits.shape[1]]  # a larger model may pad its vocabulary further
            return self._divergence(logits, their_logits, group)

        height = BLOCK_HEIGHT[states.device.type]
        blocks = zip(states.split(height), their_states.split(height), strict=True)
        return torch.cat([checkpoint(of_a_block, *block, use_reentrant=False) for block in blocks])
