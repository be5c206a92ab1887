"""How long the driver waits for nodes and for workers' answers."""

from typing import NamedTuple

import torch

from nemo_rl.config.recovery import RecoveryConfig

_SETTLE_SECONDS = 5  # resources that the previous job has just released take a moment to show as free
_HANG_SECONDS = {"cuda": 30 * 60, "cpu": 6 * 3600}


class Timeouts(NamedTuple):
    """The driver's timeouts, in seconds."""

    hang_seconds: float | None = None
    for_nodes: float = _SETTLE_SECONDS

    @classmethod
    def of(cls, options: RecoveryConfig, *, after_a_fault: bool = False) -> "Timeouts":
        """Read them from the config. Only after a fault does the run wait long for nodes, which may be restarting."""
        if after_a_fault:
            return cls(options.hang_seconds, max(_SETTLE_SECONDS, options.node_wait_seconds))
        return cls(options.hang_seconds, _SETTLE_SECONDS)

    def for_a_call(self, device: torch.device) -> float:
        """Return how long a call to a worker may take before the worker counts as hung."""
        return self.hang_seconds or _HANG_SECONDS[device.type]
