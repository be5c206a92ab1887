"""How long the driver waits for a cluster."""

from typing import NamedTuple

import torch

from nemo_rl.config.recovery import RecoveryConfig

_SETTLE_SECONDS = 5  # what the job before has just given back takes a moment to show as free
_HANG_SECONDS = {"cuda": 30 * 60, "cpu": 6 * 3600}


class Timeouts(NamedTuple):
    hang_seconds: float | None = None
    for_nodes: float = _SETTLE_SECONDS

    @classmethod
    def of(cls, options: RecoveryConfig, *, after_a_fault: bool = False) -> "Timeouts":
        """At the start, missing nodes are a mistake. After a fault, they may be on their way."""
        return cls(options.hang_seconds, max(_SETTLE_SECONDS, options.node_wait_seconds * after_a_fault))

    def for_an_answer(self, device: torch.device) -> float:
        return self.hang_seconds or _HANG_SECONDS[device.type]
