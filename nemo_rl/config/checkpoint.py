"""Options of the `checkpoint` section."""

from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.section import Location, Section
from nemo_rl.remote import is_url


class CheckpointConfig(Section):
    save_dir: Location | None = None
    """Where checkpoints go. Null is `checkpoints` in the run folder. With a URL, they are copied from there to it."""
    save_freq: PositiveInt | None = None
    """Save every so many steps. The last step is always saved."""
    save_minutes: PositiveFloat | None = 30.0
    """Also save once this long has passed since the last save."""
    save_in_background: bool = False
    """Train on while a save is written. Each worker holds a copy of its shards in the CPU's memory meanwhile."""
    keep_last: PositiveInt | None = 2
    """Checkpoints to keep, beside the best. Null keeps all."""
    save_latest: bool = True
    """Keep a link called `latest` to the newest checkpoint."""
    save_best: bool = False
    """Save whenever `best_metric` is at its best so far, and keep that checkpoint, with a link called `best`."""
    best_metric: str | None = None
    """A key of `metrics.jsonl`. Null is `val/reward` in RL, `val/teacher_kl` without a reward, and else `val/loss`."""
    best_mode: Literal["min", "max"] | None = None
    """Which end is best. Null is `min` if the metric's name has `loss` in it or ends in `_kl`."""
    save_optimizer: bool = True
    """Save AdamW's state, which is two thirds of a checkpoint. Without it, a resumed run starts AdamW afresh."""
    save_scheduler: bool = True
    """Save the place in the learning rate's schedule. Without it, a resumed run starts the schedule afresh."""
    time_limit_minutes: PositiveFloat | None = None
    """Save and stop, with status 75, when one more step and a save might end later than this after the start.
    The end of a Slurm job has the same effect, with no option."""
    resume: Location = "auto"
    """`auto` continues from the newest whole checkpoint, `never` starts afresh, and a path continues from there."""
    load_path: Location | None = None
    """Another run's checkpoint to continue from while this run has none of its own."""
    load_optimizer: bool = True
    """False starts AdamW afresh, once: the checkpoints that the run goes on to write are loaded whole."""
    load_scheduler: bool = True
    """False starts the learning rate's schedule afresh, once, over the steps that are left."""
    strict: bool = True
    """False lets tensors that the checkpoint lacks, or has in another shape, keep their initial values."""
    map_location: str = "auto"
    """Has no effect: each shard is read through the CPU's memory to the device that holds it."""
    allow_changes: bool = False
    """Resume although the config, the data or the reward has changed in a way that changes what is learned."""
    export_freq: PositiveInt | None = None
    """Every so many steps, save, and write the model for transformers to `step_N` in `export_dir`."""
    export_dir: str | None = None
    """Null is `exports` in the run folder."""
    export_final: bool = False
    """At the end, write the model for transformers to `model` in the run folder."""

    @property
    def url(self) -> str | None:
        return self.save_dir if self.save_dir and is_url(self.save_dir) else None

    @property
    def not_loaded(self) -> list[str]:
        return ["optimizer"] * (not self.load_optimizer) + ["scheduler"] * (not self.load_scheduler)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.load_path and self.resume not in ("auto", "never"):
            raise ValueError("give a path in load_path or in resume, not in both")
        if self.export_dir and is_url(self.export_dir):
            raise ValueError("export_dir must be a local folder")
        return self
