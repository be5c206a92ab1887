"""Rows through the stages, one forward and then one backward. With one stage that is a plain loop.

`torch.distributed.pipelining` wants every micro-batch to have one shape, and ours are ragged.
"""

from collections import deque
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.models.policy.collectives import Group, rank, size
from nemo_rl.models.policy.dtensor.stage import Stage
from nemo_rl.models.policy.interface import Objective, Outputs
from nemo_rl.models.policy.row import Row

_BEFORE, _AFTER = -1, 1


class Pipeline:
    def __init__(self, stage: Stage, group: Group, dtype: torch.dtype, device: torch.device) -> None:
        self._stage, self._group, self._dtype, self._device = stage, group, dtype, device
        self._outbox: tuple[int, Tensor] | None = None
        if size(group) > 1:  # NCCL wants all ranks in a group's first call
            dist.all_reduce(torch.zeros(1, device=device), group=group)

    def infer(self, rows: Iterator[Row]) -> list[Outputs]:
        results = []
        for row in rows:
            output = self._stage(row, self._receive(_BEFORE, self._stage.boundary(row)))
            if self._stage.is_last:
                results.append(output)
            else:
                self._outbox = _AFTER, output
        self._flush()
        return results

    def accumulate(self, rows: Iterator[Row], objective: Objective) -> None:
        waiting: deque[tuple[Tensor | None, Tensor]] = deque()
        for row in rows:
            waiting.append(self._forward(row, objective))
            if len(waiting) == size(self._group) - rank(self._group):
                self._backward(*waiting.popleft())
        while waiting:
            self._backward(*waiting.popleft())
        self._flush()

    def _forward(self, row: Row, objective: Objective) -> tuple[Tensor | None, Tensor]:
        received = self._receive(_BEFORE, self._stage.boundary(row))
        output = self._stage(row, received if received is None else received.requires_grad_())
        if self._stage.is_last:
            return received, objective(row, output)
        self._outbox = _AFTER, output.detach()
        return received, output

    def _backward(self, received: Tensor | None, output: Tensor) -> None:
        gradient = self._receive(_AFTER, output.shape)
        if output.requires_grad:  # an adapter may leave the first stage nothing to train
            output.backward(gradient)
        if received is not None:
            assert received.grad is not None
            self._outbox = _BEFORE, received.grad

    def _receive(self, side: int, shape: tuple[int, ...]) -> Tensor | None:
        """A send to the same neighbour goes in the same call. Apart, both would wait for the other to receive."""
        if not 0 <= rank(self._group) + side < size(self._group):
            self._flush()
            return None
        if self._outbox and self._outbox[0] != side:
            self._flush()
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        self._flush(dist.P2POp(dist.irecv, tensor, group=self._group, group_peer=rank(self._group) + side))
        return tensor

    def _flush(self, *operations: dist.P2POp) -> None:
        if self._outbox:
            (side, tensor), self._outbox = self._outbox, None
            peer = rank(self._group) + side
            operations = dist.P2POp(dist.isend, tensor.contiguous(), group=self._group, group_peer=peer), *operations
        for request in dist.batch_isend_irecv(list(operations)) if operations else ():
            request.wait()
