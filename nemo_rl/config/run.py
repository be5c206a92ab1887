"""A whole run's options."""

import re
from pathlib import Path
from typing import Self

import yaml
from pydantic import Field, model_validator

from nemo_rl.config.cluster import ClusterConfig
from nemo_rl.config.data import DataConfig
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.grpo import GRPOConfig
from nemo_rl.config.output import CheckpointConfig, LoggerConfig
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.config.section import Section


class RunConfig(Section):
    """Everything that describes a run. Make one with `load_config`."""

    name: str | None = Field(None, min_length=1)
    """The run's name. Null is made from the algorithm and the model."""
    seed: int = 42
    """The seed from which all others derive."""
    cluster: ClusterConfig = ClusterConfig()
    policy: PolicyConfig
    data: DataConfig
    generation: GenerationConfig = GenerationConfig()
    grpo: GRPOConfig = GRPOConfig()
    logger: LoggerConfig = LoggerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    @property
    def log_dir(self) -> Path:
        name = self.name or "grpo-" + re.sub(r"[^\w.-]", "_", Path(self.policy.model_name).name)
        return Path(self.logger.log_dir or f"results/{name}").expanduser()

    @property
    def save_dir(self) -> Path:
        return Path(self.checkpoint.save_dir or self.log_dir / "checkpoints").expanduser()

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)

    @model_validator(mode="after")
    def _one_micro_batch_limit(self) -> Self:
        if self.grpo.micro_batch_size and self.policy.max_tokens_per_micro_batch:
            raise ValueError("set grpo.micro_batch_size or policy.max_tokens_per_micro_batch, and the other to null")
        return self
