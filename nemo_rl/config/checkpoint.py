"""Options of the `checkpoint` section."""

from typing import Annotated, Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.marks import COMMON, unused_when
from nemo_rl.config.section import Location, Section
from nemo_rl.remote import is_url


class CheckpointConfig(Section):
    """When checkpoints and exports are written, and how a run resumes."""

    save_dir: Location | None = None
    """The folder for checkpoints. Null is `checkpoints` in the run folder. With a URL, they are written to the run
    folder and then uploaded."""
    save_freq: Annotated[PositiveInt | None, COMMON] = None
    """Save a checkpoint every this many steps. The last step is always saved."""
    save_minutes: PositiveFloat | None = 30.0
    """Also save once this many minutes have passed since the last save."""
    save_in_background: bool = False
    """Keep training while a checkpoint is written. Meanwhile each worker holds a copy of its shards in CPU memory."""
    keep_last: PositiveInt | None = 2
    """How many recent checkpoints to keep, in addition to the best one. Null keeps all."""
    save_latest: bool = True
    """Keep a link called `latest` to the newest checkpoint."""
    save_best: bool = False
    """Save whenever `best_metric` is at its best so far, and keep that checkpoint, with a link called `best`."""
    best_metric: Annotated[str | None, unused_when("save_best", False)] = None
    """The key of `metrics.jsonl` that decides which checkpoint is best. Null is `val/reward` in RL, `val/teacher_kl` in
    distillation without a reward, and `val/loss` otherwise."""
    best_mode: Annotated[Literal["min", "max"] | None, unused_when("save_best", False)] = None
    """Whether the lowest or the highest value is best. Null is `min` if the metric's name has `loss` in it or ends in
    `_kl`, and `max` otherwise."""
    save_optimizer: bool = True
    """Save the optimizer's state, which is up to two thirds of a checkpoint. Without it, a resume starts it afresh."""
    save_scheduler: bool = True
    """Save the position in the learning rate schedule. Without it, a resumed run starts the schedule afresh."""
    time_limit_minutes: PositiveFloat | None = None
    """Save and stop with status 75 when one more step and a save might not finish within this many minutes of the
    start. The end of a Slurm job has the same effect without this option."""
    resume: Location = "auto"
    """`auto` resumes from the newest complete checkpoint, `never` starts afresh, and a path resumes from that
    checkpoint."""
    load_path: Location | None = None
    """Another run's checkpoint to start from, as long as this run has none of its own."""
    load_optimizer: bool = True
    """False starts the optimizer afresh. This applies once: the run's later checkpoints are loaded in full."""
    load_scheduler: bool = True
    """False starts the learning rate schedule afresh over the remaining steps. This too applies once."""
    strict: bool = True
    """False lets tensors that the checkpoint lacks, or has in another shape, keep their initial values."""
    map_location: str = "auto"
    """Ignored. It is accepted so that configs for NVIDIA's NeMo RL load."""
    allow_changes: bool = False
    """Resume although the config, the data or the reward has changed in a way that changes what is learned."""
    export_freq: PositiveInt | None = None
    """Every this many steps, save a checkpoint and export the model for transformers to `step_N` in `export_dir`."""
    export_dir: Annotated[str | None, unused_when("export_freq", None)] = None
    """The folder for those exports. Null is `exports` in the run folder."""
    export_final: Annotated[bool, COMMON] = False
    """When the run ends, export the model for transformers to `model` in the run folder."""

    @property
    def url(self) -> str | None:
        """The remote storage that checkpoints are uploaded to, if any."""
        return self.save_dir if self.save_dir and is_url(self.save_dir) else None

    @property
    def not_loaded(self) -> list[str]:
        """The parts of a checkpoint that the user has asked not to load."""
        wanted = {"optimizer": self.load_optimizer, "scheduler": self.load_scheduler}
        return [part for part, is_wanted in wanted.items() if not is_wanted]

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        if self.load_path and self.resume not in ("auto", "never"):
            raise ValueError("give a path in load_path or in resume, not in both")
        if self.export_dir and is_url(self.export_dir):
            raise ValueError("export_dir must be a local folder")
        return self
