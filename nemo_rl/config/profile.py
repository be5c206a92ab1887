"""Options of the `profile` section."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from nemo_rl.config.section import Section


class ProfileConfig(Section):
    steps: list[PositiveInt] = Field(default_factory=list)
    """The steps to record, each into `profile/step_N` in the run folder."""
    ranks: list[NonNegativeInt] | None = Field(default_factory=lambda: [0])
    """The workers of each role to record, beside the driver. Null is all."""
    tool: Literal["torch", "nsight"] | None = "torch"
    """`torch` writes a trace for Perfetto. `nsight` marks the steps for `nsys profile`, under which the run must be."""
    memory: bool = False
    """Record allocations: on a GPU as a snapshot, and on a CPU in torch's trace."""
    ray_timeline: bool = False
    """Write the calls to all workers on one timeline."""
    batches: bool = False
    """Write the step's training batch, with every column that the loss reads."""
