"""One rank's share of every model in a run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from nemo_rl.checkpoint.files import checksums
from nemo_rl.distributed.buckets import Bucket
from nemo_rl.distributed.channels import Channel
from nemo_rl.distributed.slot import Address, Slot
from nemo_rl.models.policy.divergence import Anchor
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.trainer import Trainer


class PolicyWorker:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._trainers: dict[str, Trainer] = {}
        self._anchors: dict[str, Anchor] = {}
        self._channels: dict[str, Channel] = {}  # by the role at their far end
        self._sent: Tensor | None = None

    def create(self, role: str, spec: ModelSpec) -> None:
        self._trainers[role] = Trainer(spec, self._slot, self._anchors)

    def run(self, role: str, method: str, *args: Any) -> Any:
        return getattr(self._trainers[role], method)(*args)

    def checksums(self, files: list[Path]) -> dict[Path, str | OSError]:
        """Read this rank's share of a checkpoint that is being verified."""
        return checksums(files)

    def drop_anchors(self) -> None:
        self._anchors.clear()

    def open_channel(self, make: Callable[[Slot], Channel], to: str = "generation") -> Address | None:
        self._channels[to] = make(self._slot)
        return self._channels[to].address

    def send(self, role: str, bucket: Bucket, to: str) -> Any:
        """Every rank helps to gather the bucket, and those with a channel send it."""
        self._sent = None  # before the next is allocated
        self._sent = self._trainers[role].export(bucket)
        return self._channels[to].send(self._sent) if to in self._channels else None

    def receive(self, role: str, bucket: Bucket) -> None:
        (channel,) = self._channels.values()
        self._trainers[role].take(bucket.views(channel.receive(bucket, None)))

    def hand_over(self, source: str, role: str, bucket: Bucket) -> None:
        self._trainers[role].take(bucket.views(self._trainers[source].export(bucket)))

    def end_export(self, role: str) -> None:
        self._sent = None
        self._trainers[role].empty_cache()
