"""What a prefix's forward pass keeps for the micro-batches that continue it, and the way back for their gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nemo_rl.models.mixing.interface import StateName
from nemo_rl.models.recompute import recomputed_by


class KeptPrefix:
    """A `Past` for a micro-batch of the trainer, all of whose samples continue the same prefixes.

    Args:
        earlier: The prefixes that it continues, from the outermost on.
        length: How many tokens of its row it keeps for later micro-batches. The others are padding.
        sequences: The number of sequences in its row.
    """

    def __init__(self, earlier: Sequence["KeptPrefix"], length: int, sequences: int) -> None:
        self._earlier = [prefix for prefix in earlier if prefix.keeps]
        self._length = length
        self._sequences = sequences
        self._kept: dict[StateName, Tensor] = {}
        self.keeps: bool = length > 0

    def with_known_tokens(self, name: StateName, own: Tensor) -> Tensor:
        if not self._earlier:
            return own
        parts = [*(prefix._kept[name] for prefix in self._earlier), own]
        # Were the result saved for the backward pass, each prefix would hold a copy of all those before it.
        return recomputed_by(torch.cat(parts), partial(torch.cat, [part.detach() for part in parts]))

    def initial_states(self, name: StateName) -> Tensor | None:
        if not self._earlier:
            return None
        state = self._earlier[-1]._kept[name]
        return state.expand(self._sequences, *state.shape[1:])

    def keep(self, name: StateName, states: Tensor, output: Tensor) -> Tensor:
        _, kind = name
        states = states[: self._length if kind in ("keys", "values") else 1]
        if name not in self._kept:  # under gradient checkpointing, the backward pass comes here again
            # Megatron's checkpointing runs its first pass without gradients.
            needs_gradient = states.requires_grad or not torch.is_grad_enabled()
            kept = states.detach().clone().requires_grad_(needs_gradient)
            kept.grad_dtype = torch.float32  # so that many branches add up without rounding
            self._kept[name] = kept
        return _AddBranchGradients.apply(output, states, [self._kept[name]])


class _AddBranchGradients(torch.autograd.Function):
    """Passes a layer's output on. The backward pass gives `states` the gradient that their kept copy has gathered.

    So a prefix's backward pass is an ordinary one, whatever sharding and checkpointing do to the layer. The copy comes
    in a list, to keep it out of this graph.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, states: Tensor, kept: list[Tensor]) -> Tensor:
        (ctx.kept,) = kept
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        d_states = ctx.kept.grad
        ctx.kept.grad = None
        return d_output, d_states, None
