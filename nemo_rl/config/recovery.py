"""Options of the `recovery` section."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from nemo_rl.config.section import Section


class RecoveryConfig(Section):
    max_restarts: NonNegativeInt = 3
    """How often lost workers are replaced while the run gets no further. The next fault stops it."""
    hang_seconds: PositiveFloat | None = None
    """A worker that takes longer over one call counts as lost. Null is 30 minutes on GPUs and 6 hours on CPUs."""
    node_wait_seconds: NonNegativeFloat = 600.0
    """After a fault, how long to wait for the Ray cluster to have enough nodes again."""
