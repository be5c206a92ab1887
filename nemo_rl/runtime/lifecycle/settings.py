"""The part of a config that says how any run is logged, saved and restarted."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.config.checkpoint import CheckpointConfig
from nemo_rl.config.logger import LoggerConfig
from nemo_rl.config.profile import ProfileConfig
from nemo_rl.config.recovery import RecoveryConfig
from nemo_rl.config.training import TrainingConfig


@dataclass(frozen=True)
class RunSettings:
    """`RunPlan.settings` gives it."""

    algorithm: str
    seed: int
    training: TrainingConfig  # the algorithm's section
    checkpoint: CheckpointConfig
    recovery: RecoveryConfig
    logger: LoggerConfig
    profile: ProfileConfig
    has_validation: bool
    log_dir: Path
    save_dir: Path
    export_dir: Path
    yaml: str  # the text of `config.yaml`
    shown: dict[str, Any]  # every option as trackers show it, without secrets
    values: dict[str, Any]  # every option's real value, which is never stored
