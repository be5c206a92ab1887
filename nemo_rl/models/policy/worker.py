"""One rank's share of every model in a run."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from nemo_rl.distributed.buckets import Bucket
from nemo_rl.distributed.channels import Channel
from nemo_rl.distributed.slot import Address, Slot
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.trainer import Trainer


class PolicyWorker:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._trainers: dict[str, Trainer] = {}
        self._channel: Channel | None = None
        self._sent: Tensor | None = None

    def create(self, role: str, spec: ModelSpec) -> None:
        self._trainers[role] = Trainer(spec, self._slot)

    def run(self, role: str, method: str, *args: Any) -> Any:
        return getattr(self._trainers[role], method)(*args)

    def open_channel(self, make: Callable[[Slot], Channel]) -> Address | None:
        self._channel = make(self._slot)
        return self._channel.address

    def send(self, role: str, bucket: Bucket) -> Any:
        """Every rank helps to gather the bucket, and those with a channel send it."""
        self._sent = None  # before the next is allocated
        self._sent = self._trainers[role].export(bucket)
        return self._channel.send(self._sent) if self._channel else None

    def end_export(self, role: str) -> None:
        self._sent = None
        self._trainers[role].empty_cache()
