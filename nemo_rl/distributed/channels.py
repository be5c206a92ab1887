"""Ways for a bucket's buffer to get from one worker to others. Only a small ticket passes through the driver."""

from datetime import timedelta
from functools import cached_property
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from nemo_rl.distributed.buckets import Bucket
from nemo_rl.distributed.slot import Address, Rendezvous, Slot

_TIMEOUT = timedelta(minutes=30)


class Channel(Protocol):
    """One end. Its constructor takes the worker's slot first."""

    address: Address | None  # what the other ends have to know

    def send(self, buffer: Tensor) -> Any:
        """Return the ticket. The sender keeps the buffer until it has been received."""

    def receive(self, bucket: Bucket, ticket: Any) -> Tensor:
        """A buffer on this worker's device, which is its to keep."""


class Direct:
    """Within one process."""

    address: Address | None = None

    def __init__(self, slot: Slot) -> None:
        self._device = slot.device

    def send(self, buffer: Tensor) -> Tensor:
        return buffer

    def receive(self, bucket: Bucket, ticket: Tensor) -> Tensor:
        return ticket.to(self._device)


class CudaIpc:
    """Between two processes on one GPU, where NCCL refuses to work."""

    address: Address | None = None

    def __init__(self, slot: Slot) -> None:
        self._device = slot.device

    def send(self, buffer: Tensor) -> Any:
        return reduce_tensor(buffer)

    def receive(self, bucket: Bucket, ticket: Any) -> Tensor:
        rebuild, arguments = ticket
        buffer = rebuild(*arguments).clone()
        torch.cuda.synchronize(self._device)  # the sender frees its own next
        return buffer


class Broadcast:
    """From rank 0 to all others at once, by NCCL or gloo, in a group apart from the workers' own."""

    def __init__(self, slot: Slot, *, rank: int, size: int, on_gpus: bool, meeting: Address | bool) -> None:
        """For rank 0, `meeting` is whether all are on its machine. For the others it is rank 0's `address`."""
        self._rank, self._size, self._device = rank, size, slot.device
        self._wire = slot.device if on_gpus else torch.device("cpu")
        self._rendezvous = Rendezvous(slot)
        self.address: Address | None = self._rendezvous.open(meeting) if isinstance(meeting, bool) else meeting

    def send(self, buffer: Tensor) -> None:
        self._broadcast(buffer.to(self._wire))

    def receive(self, bucket: Bucket, ticket: None) -> Tensor:
        return self._broadcast(bucket.allocate(self._wire)).to(self._device)

    def _broadcast(self, buffer: Tensor) -> Tensor:
        self._group.broadcast(buffer, 0).wait()
        if buffer.is_cuda:  # `wait` has only ordered the streams
            torch.cuda.synchronize(buffer.device)
        return buffer

    @cached_property
    def _group(self) -> Any:
        assert self.address
        store = self._rendezvous.store(self.address, self._rank, self._size)
        backend: Any = dist.ProcessGroupNCCL if self._wire.type == "cuda" else dist.ProcessGroupGloo
        return backend(store, self._rank, self._size, timeout=_TIMEOUT)
