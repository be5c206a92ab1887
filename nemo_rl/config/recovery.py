"""Options of the `recovery` section."""

from typing import Annotated

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from nemo_rl.config.conditions import TRAINING_ONLY
from nemo_rl.config.section import Section


class RecoveryConfig(Section):
    """How a run goes on after it loses a worker or a node."""

    max_restarts: NonNegativeInt = 3
    """How many times lost workers are replaced without the run making progress. One more fault then stops the run."""
    hang_seconds: PositiveFloat | None = None
    """A worker that takes longer than this for one call counts as lost. Null is 30 minutes on GPUs and 6 hours on
    CPUs."""
    node_wait_seconds: Annotated[NonNegativeFloat, TRAINING_ONLY] = 600.0
    """How many seconds to wait after a fault for the Ray cluster to have enough nodes again."""
