"""Offloading tensors to CPU memory while their device is needed for something else."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor as it is."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


class CpuOffload:
    """Moves a set of tensors to CPU memory and back.

    It resizes the storage under the tensors instead of replacing them, so every view of them stays valid. With
    `keep_values=False`, the memory is only freed and allocated again.
    """

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], *, keep_values: bool = True) -> None:
        self._tensors = tensors
        self._keep_values = keep_values
        self._offloaded: dict[UntypedStorage, tuple[int, UntypedStorage | None]] = {}

    @property
    def is_offloaded(self) -> bool:
        return bool(self._offloaded)

    def offload(self) -> None:
        """Free the tensors' device memory, after copying their values to the CPU."""
        for tensor in self._tensors():
            storage = local(tensor).untyped_storage()
            size = storage.nbytes()
            # An empty storage is shared with an earlier tensor. A fixed-size one is pinned, so it is on the CPU.
            if not size or not storage.resizable():
                continue
            copy = None
            if self._keep_values:
                host = torch.empty(size, dtype=torch.uint8, pin_memory=storage.device.type == "cuda")
                copy = host.untyped_storage().copy_(storage)
            self._offloaded[storage] = size, copy
            storage.resize_(0)

    def reload(self) -> None:
        """Bring the tensors back to their device, if they are offloaded."""
        while self._offloaded:
            storage, (size, copy) = self._offloaded.popitem()
            storage.resize_(size)
            if copy is not None:
                storage.copy_(copy)

    def readable(self, view: Tensor) -> Tensor:
        """Return a tensor with the view's values: the view itself, or its CPU copy while it is offloaded."""
        _, copy = self._offloaded.get(view.untyped_storage(), (0, None))
        if copy is None:
            return view
        return torch.empty(0, dtype=view.dtype).set_(copy, view.storage_offset(), view.shape, view.stride())

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Keep the tensors on their device within the block, and offload them again if they were offloaded before."""
        were_offloaded = self.is_offloaded
        self.reload()
        yield
        if were_offloaded:
            self.offload()
