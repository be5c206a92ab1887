"""Tensors that wait in the CPU's memory while their device is needed for something else."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


class CpuOffload:
    """The storage under the tensors is emptied and refilled, so every view of it stays valid."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], *, keep_values: bool = True) -> None:
        self._tensors, self._keep_values = tensors, keep_values
        self._parked: dict[UntypedStorage, tuple[int, UntypedStorage | None]] = {}

    @property
    def is_parked(self) -> bool:
        return bool(self._parked)

    def park(self) -> None:
        for storage in (local(tensor).untyped_storage() for tensor in self._tensors()):
            # An empty one was under an earlier tensor too, and a fixed one is pinned, so on the CPU already.
            if (size := storage.nbytes()) and storage.resizable():
                copy = None
                if self._keep_values:
                    host = torch.empty(size, dtype=torch.uint8, pin_memory=storage.device.type == "cuda")
                    copy = host.untyped_storage().copy_(storage)
                self._parked[storage] = size, copy
                storage.resize_(0)

    def fetch(self) -> None:
        while self._parked:
            storage, (size, copy) = self._parked.popitem()
            storage.resize_(size)
            if copy is not None:
                storage.copy_(copy)

    def readable(self, view: Tensor) -> Tensor:
        """A view's values, from wherever they are now."""
        _, copy = self._parked.get(view.untyped_storage(), (0, None))
        if copy is None:
            return view
        return torch.empty(0, dtype=view.dtype).set_(copy, view.storage_offset(), view.shape, view.stride())

    @contextmanager
    def fetched(self) -> Iterator[None]:
        """On the device for a while, and then wherever they were."""
        were_parked = self.is_parked
        self.fetch()
        yield
        if were_parked:
            self.park()
