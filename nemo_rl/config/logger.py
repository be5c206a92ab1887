"""Options of the `logger` section."""

import logging
import re
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from nemo_rl.config.section import Arguments, Section, is_switched_on

TRACKERS = ("wandb", "tensorboard", "mlflow", "swanlab", "trackio")


def is_debugging() -> bool:
    return is_switched_on("NEMO_RL_DEBUG")


class TrackerConfig(Section):
    enabled: bool = False
    """Send metrics and samples to this tracker."""


class _Named(TrackerConfig):
    project: str = Field("nemo-rl", min_length=1)
    """The project, which MLflow calls an experiment."""
    name: str | None = None
    """The run's name there. Null is the run folder's."""


class _Grouped(_Named):
    group: str | None = None
    """A name for related runs."""


class _Described(_Grouped):
    entity: str | None = None
    """The team or workspace. Null is your own."""
    tags: list[str] = Field(default_factory=list)
    """Labels for the run."""
    notes: str | None = None
    """A description of the run."""
    mode: Literal["online", "offline"] | None = None
    """`offline` only writes to the run folder, for the tracker's own `sync` command. Null leaves it to the client."""


class WandbConfig(_Described):
    config: Arguments = Field(default_factory=dict)
    """More values to show beside the run's options."""


class SwanlabConfig(_Described):
    pass


class TensorboardConfig(TrackerConfig):
    log_dir: str | None = None
    """Where the event files go, in a folder for each run. Null is `tensorboard` in the run folder."""


class MlflowConfig(_Named):
    tracking_uri: str | None = None
    """The server or database. Null is `MLFLOW_TRACKING_URI`, or else `mlflow.db` in the working folder."""
    tags: dict[str, str] = Field(default_factory=dict)
    """Labels for the run."""

    @field_validator("tracking_uri")
    @classmethod
    def _holds_no_secret(cls, uri: str | None) -> str | None:
        if re.search(r"://[^/]*:[^/]*@|\?.*=", uri or ""):
            raise ValueError("a password or a query would reach saved configs; give this one in MLFLOW_TRACKING_URI")
        return uri


class TrackioConfig(_Grouped):
    space_id: str | None = None
    """A Hugging Face Space to log to. A new one is private. Null logs to `TRACKIO_DIR` on this machine."""


class LoggerConfig(Section):
    log_dir: str | None = None
    """The run folder. Null is `results/NAME`."""
    level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    """The least that is shown and written: calls to workers, progress, notices, or warnings."""
    console: bool = True
    """Show the run in the terminal."""
    file: bool = True
    """Write the same lines to `log_file`."""
    log_file: str = Field("training.log", min_length=1)
    """A path from the run folder."""
    format: str = "%(asctime)s - %(name)s - %(levelname)s - %(message)s"
    """Of a line in `log_file`, as Python's `logging` takes it."""
    report: bool = True
    """Write `report.html` when the run ends."""
    peak_tflops: PositiveFloat | None = None
    """What one device can do, for `perf/mfu`. Null is the GPU's dense bf16 peak, where that is known."""
    num_samples: NonNegativeInt = 8
    """Responses in the table that trackers get of each validation, and of the rollouts of some steps."""
    sample_period: PositiveInt = 50
    """Steps between tables of rollouts."""
    tracker_timeout: PositiveFloat = 60.0
    """Seconds that a run waits, once it has ended, for its trackers to send the rest."""
    wandb: WandbConfig = WandbConfig()
    tensorboard: TensorboardConfig = TensorboardConfig()
    mlflow: MlflowConfig = MlflowConfig()
    swanlab: SwanlabConfig = SwanlabConfig()
    trackio: TrackioConfig = TrackioConfig()

    @property
    def trackers(self) -> dict[str, TrackerConfig]:
        return {name: options for name in TRACKERS if (options := getattr(self, name)).enabled}

    @field_validator("level", mode="before")
    @classmethod
    def _in_any_case(cls, level: Any) -> Any:
        return level.upper() if isinstance(level, str) else level

    @field_validator("log_file")
    @classmethod
    def _spares_the_records(cls, path: str) -> str:
        if path.endswith((".json", ".jsonl", ".yaml", ".html")):
            raise ValueError("it holds plain text, and such a name could be that of another of the run's files")
        return path

    @field_validator("format")
    @classmethod
    def _formats(cls, form: str) -> str:
        try:
            logging.Formatter(form).format(logging.makeLogRecord({"levelno": logging.INFO}))
        except TypeError as error:
            raise ValueError(str(error)) from error
        return form
