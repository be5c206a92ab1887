"""Options of the `logger` section."""

import logging
import re
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from nemo_rl.config.conditions import SAMPLING_ONLY, TRAINING_ONLY
from nemo_rl.config.marks import UnusedIf, unused_when
from nemo_rl.config.section import Arguments, Section, is_switched_on

TRACKERS = ("wandb", "tensorboard", "mlflow", "swanlab", "trackio")


def is_debugging() -> bool:
    return is_switched_on("NEMO_RL_DEBUG")


_NO_TRACKER = UnusedIf("no tracker is enabled", lambda run: not run.section.trackers)


class TrackerConfig(Section):
    """Options that every experiment tracker has."""

    enabled: bool = False
    """Send metrics and samples to this tracker."""


class _Named(TrackerConfig):
    project: str = Field("nemo-rl", min_length=1)
    """The project, which MLflow calls an experiment."""
    name: str | None = None
    """The run's name in the tracker. Null uses the name of the run folder."""


class _Grouped(_Named):
    group: str | None = None
    """A name under which the tracker groups related runs."""


class _Described(_Grouped):
    entity: str | None = None
    """The team or workspace. Null is your own."""
    tags: list[str] = Field(default_factory=list)
    """Labels for the run."""
    notes: str | None = None
    """A description of the run."""
    mode: Literal["online", "offline"] | None = None
    """`offline` only writes to the run folder, for the tracker's own `sync` command to upload later. Null lets the
    tracker's client decide."""


class WandbConfig(_Described):
    """Options of Weights & Biases."""

    config: Arguments = Field(default_factory=dict)
    """Extra values to show next to the run's options."""


class SwanlabConfig(_Described):
    """Options of SwanLab."""


class TensorboardConfig(TrackerConfig):
    """Options of TensorBoard."""

    log_dir: str | None = None
    """The folder for event files, with a subfolder for each run. Null is `tensorboard` in the run folder."""


class MlflowConfig(_Named):
    """Options of MLflow."""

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
    """Options of Trackio."""

    space_id: str | None = None
    """A Hugging Face Space to log to. A new one is private. Null logs to `TRACKIO_DIR` on this machine."""


class LoggerConfig(Section):
    """What a run prints, writes to its folder and sends to trackers."""

    log_dir: str | None = None
    """The run folder, which holds the logs, metrics and checkpoints. Null is `results/NAME`."""
    level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    """The lowest level that is shown and written. `DEBUG` adds the calls to workers, `INFO` is progress, `WARNING` is
    notices, and `ERROR` is warnings and errors."""
    console: bool = True
    """Show the run's progress in the terminal."""
    file: bool = True
    """Write the same lines to `log_file`."""
    log_file: Annotated[str, unused_when("file", False)] = Field("training.log", min_length=1)
    """The path of the log file, relative to the run folder."""
    format: Annotated[str, unused_when("file", False)] = "%(asctime)s - %(name)s - %(levelname)s - %(message)s"
    """The format of a line in `log_file`, in the syntax of Python's `logging`."""
    report: bool = True
    """Write `report.html` when the run ends."""
    peak_tflops: Annotated[PositiveFloat | None, TRAINING_ONLY] = None
    """The peak TFLOPS of one device, for `perf/mfu`. Null uses the GPU's dense bf16 peak, if it is known."""
    num_samples: Annotated[NonNegativeInt, SAMPLING_ONLY, _NO_TRACKER] = 8
    """The number of responses in each table of samples that is sent to trackers. There is a table for each validation,
    and one of training rollouts every `sample_period` steps."""
    sample_period: Annotated[PositiveInt, SAMPLING_ONLY, TRAINING_ONLY, _NO_TRACKER] = 50
    """The number of steps between tables of training rollouts."""
    tracker_timeout: Annotated[PositiveFloat, _NO_TRACKER] = 60.0
    """How many seconds a finished run waits for its trackers to send what is left."""
    wandb: Annotated[WandbConfig, unused_when("wandb.enabled", False)] = WandbConfig()
    tensorboard: Annotated[TensorboardConfig, unused_when("tensorboard.enabled", False)] = TensorboardConfig()
    mlflow: Annotated[MlflowConfig, unused_when("mlflow.enabled", False)] = MlflowConfig()
    swanlab: Annotated[SwanlabConfig, unused_when("swanlab.enabled", False)] = SwanlabConfig()
    trackio: Annotated[TrackioConfig, unused_when("trackio.enabled", False)] = TrackioConfig()

    @property
    def trackers(self) -> dict[str, TrackerConfig]:
        """The enabled trackers by name."""
        return {name: options for name in TRACKERS if (options := getattr(self, name)).enabled}

    @field_validator("level", mode="before")
    @classmethod
    def _in_any_case(cls, level: Any) -> Any:
        return level.upper() if isinstance(level, str) else level

    @field_validator("log_file")
    @classmethod
    def _refuse_names_of_other_files(cls, path: str) -> str:
        if path.endswith((".json", ".jsonl", ".yaml", ".html")):
            raise ValueError(
                "the log is plain text, and a name with this ending could overwrite another file of the run"
            )
        return path

    @field_validator("format")
    @classmethod
    def _check_format(cls, form: str) -> str:
        try:
            logging.Formatter(form).format(logging.makeLogRecord({"levelno": logging.INFO}))
        except TypeError as error:
            raise ValueError(str(error)) from error
        return form
