"""One rank's share of every model in a run."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from nemo_rl.distributed.slot import Slot
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.trainer import Trainer


class PolicyWorker:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._trainers: dict[str, Trainer] = {}
        self._exporting: Iterator[tuple[str, Tensor]] = iter(())

    def create(self, role: str, spec: ModelSpec) -> None:
        self._trainers[role] = Trainer(spec, self._slot)

    def run(self, role: str, method: str, *args: Any) -> Any:
        return getattr(self._trainers[role], method)(*args)

    def begin_export(self, role: str) -> None:
        self._exporting = self._trainers[role].weights()

    def next_bucket(self, size: int, wanted: bool) -> tuple[bool, dict[str, Tensor]]:
        """Whether more may follow, and the next tensors up to about `size` bytes. Every rank helps to gather them."""
        bucket = {}
        for name, tensor in self._exporting:
            if wanted:
                # A view of a flat buffer would be pickled with all of that buffer.
                bucket[name] = tensor.to("cpu", copy=True) if self._slot.remote else tensor
            size -= tensor.nbytes
            if size <= 0:
                return True, bucket
        return False, bucket
