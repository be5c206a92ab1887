"""Options of the `generation.sglang_cfg` section."""

from typing import Self

from pydantic import Field, model_validator

from nemo_rl.config.engines import EngineConfig
from nemo_rl.config.section import Arguments


class SglangConfig(EngineConfig):
    python: str | None = None
    """The Python of an environment that has SGLang. Null builds one with uv on first use."""
    env_vars: Arguments = Field(default_factory=dict)
    """More environment variables for SGLang's processes, which inherit all but `PYTHONPATH` and `PYTHONHOME`."""
    disable_log_stats: bool = True
    """False shows SGLang's own log, with its throughput and the use of its cache."""

    @model_validator(mode="after")
    def _variables_are_plain(self) -> Self:
        if names := [name for name, value in self.env_vars.items() if not isinstance(value, str | int | float)]:
            raise ValueError(f"env_vars: {', '.join(names)} must be a text or a number")
        return self
