"""Muon: momentum whose every matrix is orthogonalised before it is applied.

It computes what `torch.optim.Muon` does with `adjust_lr_fn="match_rms_adamw"`. That class takes only whole matrices,
one at a time and always in bf16, so it cannot serve for shards, stacked experts or exact runs in fp32.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.checkpoint.shards import Box, Shard, box_at, overlap, size_of, within
from nemo_rl.distributed.slot import Slot
from nemo_rl.models.policy.interface import OptimizerSpec, Part
from nemo_rl.models.policy.update_rules.chunks import chunks, masters_of, moments_of
from nemo_rl.models.policy.update_rules.moments import Moments

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_LEAST_NORM = 1e-7
_VALUES_IN_A_STACK = 1 << 24  # of the experts that are orthogonalised together


class _Matrices(NamedTuple):
    """What one rank orthogonalises at a time: a whole matrix, or those of some experts of a stack."""

    name: str
    box: Box


class Muon:
    """Muon on a rank's parts of the hidden matrices.

    A matrix is orthogonalised whole and in the shape that transformers gives it, however the backend splits or joins
    it. So the result does not depend on the layout. The ranks share out the matrices.

    Args:
        parts: This rank's parts of the matrices.
        shapes: The full shapes of the matrices of all ranks, by name.
        spec: The settings.
        moment_dtype: The dtype in which the momentum is stored.
        dtype: The dtype in which matrices are sent and orthogonalised.
        slot: This worker's rank and device.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        shapes: Mapping[str, tuple[int, ...]],
        spec: OptimizerSpec,
        *,
        moment_dtype: torch.dtype,
        dtype: torch.dtype,
        slot: Slot,
    ) -> None:
        self._parts = parts
        self._spec = spec
        self._dtype = dtype
        self._slot = slot
        # In order of size, so that the ranks of a round have about the same work.
        matrices = (each for name in sorted(shapes) for each in _matrices_of(name, shapes[name]))
        self._matrices = sorted(matrices, key=lambda each: math.prod(size_of(each.box)))
        self.state = Moments(["momentum"], parts, moment_dtype)

    def apply(self, learning_rate: float, step: int) -> None:
        """Update the weights. The gradients' memory holds each stage of the update in turn."""
        self._replace_gradients_with_momentum(step)
        self._orthogonalize_gradients()
        for chunk in chunks(self._parts):
            with masters_of(chunk) as masters:
                torch._foreach_mul_(masters, 1 - learning_rate * self._spec.weight_decay)
                torch._foreach_add_(masters, [piece.gradient for piece in chunk], alpha=-learning_rate)

    def _replace_gradients_with_momentum(self, step: int) -> None:
        beta = self._spec.muon_momentum
        for chunk in chunks(self._parts):
            gradients = [piece.gradient for piece in chunk]
            with moments_of(chunk, self.state["momentum"], step) as momenta:
                torch._foreach_lerp_(momenta, gradients, 1 - beta)
                if self._spec.muon_nesterov:
                    torch._foreach_lerp_(gradients, momenta, beta)
                else:
                    torch._foreach_copy_(gradients, momenta)

    def _orthogonalize_gradients(self) -> None:
        """Go through the matrices in rounds. In each, a rank gathers one, orthogonalises it and sends it to all."""
        held: dict[str, list[Shard]] = defaultdict(list)
        first_copies: dict[str, list[Shard]] = defaultdict(list)
        for part in self._parts:
            if part.master.grad is None:
                continue
            for shard in part.cut(part.master.grad):
                held[shard.name].append(shard)
                if part.is_first_copy:
                    first_copies[shard.name].append(shard)

        ranks = self._slot.world_size
        for start in range(0, len(self._matrices), ranks):
            in_round = self._matrices[start : start + ranks]
            own = None
            for owner, matrices in enumerate(in_round):
                whole = self._gather(matrices, first_copies[matrices.name], owner)
                if owner == self._slot.rank:
                    own = whole
            if own is not None:
                own = orthogonalize(own)
            for owner, matrices in enumerate(in_round):
                self._scatter(matrices, own if owner == self._slot.rank else None, held[matrices.name], owner)

    def _gather(self, matrices: _Matrices, shards: list[Shard], owner: int) -> Tensor:
        """Assemble the matrices on their owner. One rank writes each value and the others leave 0, so they add up."""
        whole = torch.zeros(size_of(matrices.box), dtype=self._dtype, device=self._slot.device)
        for region, values in _shared_regions(matrices.box, shards):
            whole[region].copy_(values)
        if self._slot.world_size > 1:
            dist.reduce(whole, owner)
        return whole

    def _scatter(self, matrices: _Matrices, whole: Tensor | None, shards: list[Shard], owner: int) -> None:
        """Send the owner's orthogonal matrices to all ranks, and store them, scaled, in the shards."""
        shape = size_of(matrices.box)
        if whole is None:
            whole = torch.empty(shape, dtype=self._dtype, device=self._slot.device)
        if self._slot.world_size > 1:
            dist.broadcast(whole, owner)
        # The root mean square of an orthogonal matrix's values is 1 / sqrt(its longer side).
        scale = self._spec.muon_scale * math.sqrt(max(shape[-2:]))
        for region, values in _shared_regions(matrices.box, shards):
            values.copy_(whole[region]).mul_(scale)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return a matrix, or each of a stack, with its singular values brought near 1 by Newton-Schulz iteration."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    stack = matrices.view(-1, *matrices.shape[-2:])
    is_tall = stack.shape[1] > stack.shape[2]
    if is_tall:  # the Gram matrix of the shorter side is smaller
        stack = stack.mT
    stack = stack / torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True).clamp(min=_LEAST_NORM)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = stack @ stack.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        stack = torch.baddbmm(stack, polynomial, stack, beta=a)
    if is_tall:
        stack = stack.mT
    return stack.contiguous().view(matrices.shape)


def _matrices_of(name: str, shape: tuple[int, ...]) -> Iterator[_Matrices]:
    """Yield a weight's matrix, or its experts' matrices in stacks of a limited size."""
    whole = box_at([0] * len(shape), shape)
    if len(shape) == 2:
        yield _Matrices(name, whole)
        return
    experts = shape[0]
    at_a_time = max(1, _VALUES_IN_A_STACK // math.prod(shape[1:]))
    for first in range(0, experts, at_a_time):
        yield _Matrices(name, (slice(first, min(first + at_a_time, experts)), *whole[1:]))


def _shared_regions(box: Box, shards: list[Shard]) -> Iterator[tuple[Box, Tensor]]:
    """Yield each region of `box` that a shard holds, as an index into the box and a view of the shard."""
    for shard in shards:
        if common := overlap(box, shard.box):
            yield within(common, box), shard.tensor[within(common, shard.box)]
