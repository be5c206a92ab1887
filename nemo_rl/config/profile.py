"""Options of the `profile` section."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from nemo_rl.config.conditions import WITHOUT_RAY
from nemo_rl.config.marks import UnusedIf
from nemo_rl.config.section import Section

_WORKERS_RECORD_NOTHING = UnusedIf(
    "profile.tool is null and profile.memory is false", lambda run: not (run.section.tool or run.section.memory)
)


class ProfileConfig(Section):
    """What to record of chosen steps, to find out where time and memory go."""

    steps: list[PositiveInt] = Field(default_factory=list)
    """The steps to profile. Each is written to `profile/step_N` in the run folder."""
    ranks: Annotated[list[NonNegativeInt] | None, _WORKERS_RECORD_NOTHING] = Field(default_factory=lambda: [0])
    """The ranks of each role to profile, in addition to the driver. Null profiles all."""
    tool: Literal["torch", "nsight"] | None = "torch"
    """`torch` writes a trace for Perfetto. `nsight` marks the steps for Nsight Systems, and the run must be started
    under `nsys profile`."""
    memory: bool = False
    """Record memory allocations: as a snapshot on a GPU, and in torch's trace on a CPU."""
    ray_timeline: Annotated[bool, WITHOUT_RAY] = False
    """Write one timeline with the calls to all workers."""
    batches: bool = False
    """Write the step's training batch, with every column that the loss reads."""
