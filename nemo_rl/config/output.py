"""Options of the `logger` and `checkpoint` sections."""

from pydantic import PositiveFloat, PositiveInt

from nemo_rl.config.section import Section


class LoggerConfig(Section):
    log_dir: str | None = None
    """The run folder. Null is `results/NAME`."""


class CheckpointConfig(Section):
    save_dir: str | None = None
    """Where checkpoints go. Null is `checkpoints` in the run folder."""
    save_freq: PositiveInt | None = None
    """Save every so many steps. The last step is always saved."""
    save_minutes: PositiveFloat | None = 30.0
    """Also save once this long has passed since the last save."""
    keep_last: PositiveInt | None = 2
    """Checkpoints to keep. Null keeps all."""
    resume: str = "auto"
    """`auto` continues from the newest whole checkpoint, `never` starts afresh, and a path continues from there."""
    allow_changes: bool = False
    """Resume although the config, the data or the reward has changed in a way that changes what is learned."""
    export_final: bool = False
    """At the end, write the model for transformers to `model` in the run folder."""
