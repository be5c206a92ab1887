"""The worker that holds one rank's part of every model in a run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from nemo_rl.checkpoint.files import checksums
from nemo_rl.distributed.buckets import Bucket
from nemo_rl.distributed.channels import Channel
from nemo_rl.distributed.slot import Address, Slot
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.reference_states import ReferenceStates
from nemo_rl.models.policy.trainer import Trainer


class PolicyWorker:
    """Holds a `Trainer` for each role (policy, reference, critic and so on). The driver calls its methods by name."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._trainers: dict[str, Trainer] = {}
        self._references: dict[str, ReferenceStates] = {}
        self._channels: dict[str, Channel] = {}  # by the role that receives the weights
        self._sent: Tensor | None = None  # kept alive until the receiver has read it

    def create(self, role: str, spec: ModelSpec) -> None:
        """Build and load the model of a role."""
        self._trainers[role] = Trainer(spec, self._slot, self._references)

    def run(self, role: str, method: str, *args: Any) -> Any:
        """Call a method of a role's trainer."""
        return getattr(self._trainers[role], method)(*args)

    def checksums(self, files: list[Path]) -> dict[Path, str | OSError]:
        """Compute the checksums of this rank's share of a checkpoint's files."""
        return checksums(files)

    def drop_reference_states(self) -> None:
        """Free the hidden states that `Trainer.record_reference_states` stored."""
        self._references.clear()

    def open_channel(self, make: Callable[[Slot], Channel], to: str = "generation") -> Address | None:
        """Open this rank's end of a weight-sync channel, and return the address that the other ends need, if any."""
        self._channels[to] = make(self._slot)
        return self._channels[to].address

    def send(self, role: str, bucket: Bucket, to: str) -> Any:
        """Gather a bucket of a role's weights. Every rank takes part, and those with a channel to `to` send it."""
        self._sent = None  # free the last buffer before allocating the next
        self._sent = self._trainers[role].export(bucket)
        return self._channels[to].send(self._sent) if to in self._channels else None

    def receive(self, role: str, bucket: Bucket) -> None:
        """Receive a bucket of weights into a frozen role that has its own workers."""
        (channel,) = self._channels.values()
        self._trainers[role].take(bucket.views(channel.receive(bucket, None)))

    def copy_between_roles(self, source: str, role: str, bucket: Bucket) -> None:
        """Copy a bucket of weights from the role `source` to a frozen role on the same workers."""
        self._trainers[role].take(bucket.views(self._trainers[source].export(bucket)))

    def end_export(self, role: str) -> None:
        """Free the memory of a weight sync."""
        self._sent = None
        self._trainers[role].empty_cache()
