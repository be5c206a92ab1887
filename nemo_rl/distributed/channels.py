"""Channels that move a bucket's buffer from one worker to others. Only a small ticket passes through the driver."""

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
    """One end of a channel. Its constructor takes the worker's slot as the first argument."""

    address: Address | None  # what the other ends need in order to connect

    def send(self, buffer: Tensor) -> Any:
        """Send a buffer, and return the ticket for `receive`. The caller must keep the buffer until it is received."""

    def receive(self, bucket: Bucket, ticket: Any) -> Tensor:
        """Return the buffer on this worker's device. The caller may keep it."""


class Direct:
    """A channel within one process, whose ticket is the buffer itself."""

    address: Address | None = None

    def __init__(self, slot: Slot) -> None:
        self._device = slot.device

    def send(self, buffer: Tensor) -> Tensor:
        return buffer

    def receive(self, bucket: Bucket, ticket: Tensor) -> Tensor:
        return ticket.to(self._device)


class CudaIpc:
    """A channel between two processes on the same GPU, where NCCL cannot be used."""

    address: Address | None = None

    def __init__(self, slot: Slot) -> None:
        self._device = slot.device

    def send(self, buffer: Tensor) -> Any:
        return reduce_tensor(buffer)

    def receive(self, bucket: Bucket, ticket: Any) -> Tensor:
        rebuild, arguments = ticket
        buffer = rebuild(*arguments).clone()
        torch.cuda.synchronize(self._device)  # the copy must finish before the sender frees its buffer
        return buffer


class Broadcast:
    """A channel from rank 0 to all other ranks, by NCCL or gloo, in a process group of its own."""

    def __init__(self, slot: Slot, *, rank: int, size: int, on_gpus: bool, meeting: Address | bool) -> None:
        """On rank 0, `meeting` says whether all ranks are on one machine. On the others, it is rank 0's `address`."""
        self._rank = rank
        self._size = size
        self._device = slot.device
        self._transfer_device = slot.device if on_gpus else torch.device("cpu")
        self._rendezvous = Rendezvous(slot)
        self.address: Address | None = self._rendezvous.open(meeting) if isinstance(meeting, bool) else meeting

    def send(self, buffer: Tensor) -> None:
        self._broadcast(buffer.to(self._transfer_device))

    def receive(self, bucket: Bucket, ticket: None) -> Tensor:
        return self._broadcast(bucket.allocate(self._transfer_device)).to(self._device)

    def _broadcast(self, buffer: Tensor) -> Tensor:
        self._group.broadcast(buffer, 0).wait()
        if buffer.is_cuda:  # on a GPU, `wait` only orders the streams and does not block
            torch.cuda.synchronize(buffer.device)
        return buffer

    @cached_property
    def _group(self) -> Any:
        assert self.address
        store = self._rendezvous.store(self.address, self._rank, self._size)
        backend: Any = dist.ProcessGroupNCCL if self._transfer_device.type == "cuda" else dist.ProcessGroupGloo
        return backend(store, self._rank, self._size, timeout=_TIMEOUT)
