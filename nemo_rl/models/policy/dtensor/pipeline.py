"""The 1F1B pipeline schedule. With one stage, it is a plain loop over the micro-batches.

`torch.distributed.pipelining` cannot serve, because it needs micro-batches of one shape and ours are ragged.
"""

from collections import deque
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.models.policy.collectives import Group, rank, size
from nemo_rl.models.policy.dtensor.stage import PipelineStage
from nemo_rl.models.policy.interface import Objective, Outputs
from nemo_rl.models.policy.row import Row

_PREVIOUS = -1
_NEXT = 1


class Pipeline:
    """Runs rows through this rank's stage, and exchanges activations and gradients with its neighbours."""

    def __init__(self, stage: PipelineStage, group: Group, dtype: torch.dtype, device: torch.device) -> None:
        self._stage = stage
        self._group = group
        self._dtype = dtype
        self._device = device
        self._pending_send: tuple[int, Tensor] | None = None
        if size(group) > 1:  # NCCL needs every rank to take part in a group's first call
            dist.all_reduce(torch.zeros(1, device=device), group=group)

    def infer(self, rows: Iterator[Row]) -> list[Outputs]:
        """Run the forward pass, and return each row's outputs on the last stage."""
        results = []
        for row in rows:
            output = self._stage(row, self._receive(_PREVIOUS, self._stage.boundary(row)))
            if self._stage.is_last:
                results.append(output)
            else:
                self._pending_send = _NEXT, output
        self._flush()
        return results

    def accumulate(self, rows: Iterator[Row], objective: Objective) -> None:
        """Run both passes. Once the pipeline is full, each forward pass is followed by one backward pass."""
        in_flight: deque[tuple[Tensor | None, Tensor]] = deque()
        for row in rows:
            in_flight.append(self._forward(row, objective))
            if len(in_flight) == size(self._group) - rank(self._group):
                self._backward(*in_flight.popleft())
        while in_flight:
            self._backward(*in_flight.popleft())
        self._flush()

    def _forward(self, row: Row, objective: Objective) -> tuple[Tensor | None, Tensor]:
        """Return the activations received, if any, and the tensor from which the backward pass starts."""
        received = self._receive(_PREVIOUS, self._stage.boundary(row))
        output = self._stage(row, received if received is None else received.requires_grad_())
        if self._stage.is_last:
            return received, objective(row, output)
        self._pending_send = _NEXT, output.detach()
        return received, output

    def _backward(self, received: Tensor | None, output: Tensor) -> None:
        gradient = self._receive(_NEXT, output.shape)
        if output.requires_grad:  # an adapter may leave the first stage nothing to train
            output.backward(gradient)
        if received is not None:
            assert received.grad is not None
            self._pending_send = _PREVIOUS, received.grad

    def _receive(self, direction: int, shape: tuple[int, ...]) -> Tensor | None:
        """Receive a tensor from a neighbouring stage, or return None if there is no stage there.

        A pending send to the same neighbour goes into the same call. Otherwise both would block in their sends.
        """
        if not 0 <= rank(self._group) + direction < size(self._group):
            self._flush()
            return None
        if self._pending_send and self._pending_send[0] != direction:
            self._flush()
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        self._flush(dist.P2POp(dist.irecv, tensor, group=self._group, group_peer=rank(self._group) + direction))
        return tensor

    def _flush(self, *operations: dist.P2POp) -> None:
        """Run the pending send together with these operations, and wait for all of them."""
        batch = list(operations)
        if self._pending_send:
            direction, tensor = self._pending_send
            self._pending_send = None
            peer = rank(self._group) + direction
            batch.insert(0, dist.P2POp(dist.isend, tensor.contiguous(), group=self._group, group_peer=peer))
        if batch:
            for request in dist.batch_isend_irecv(batch):
                request.wait()
