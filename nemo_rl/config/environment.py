"""Options of an RL algorithm's `env` section."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from nemo_rl.config.cluster import DevicesConfig
from nemo_rl.config.section import Arguments, Location, Section


class EnvConfig(Section):
    name: Literal["single_turn"] = "single_turn"
    """The environment. `single_turn` asks for one response and scores it with `reward`."""
    reward: Location = "math"
    """`math`, your own function as `PATH.py:NAME`, or a reward model as `model:NAME`."""
    reward_kwargs: Arguments = Field(default_factory=dict)
    """More arguments for the reward function."""
    reward_timeout: PositiveFloat = 10.0
    """Seconds after which a reward call is killed. The response scores 0 and is counted."""
    num_workers: PositiveInt = 2
    """Processes that compute rewards."""
    cluster: DevicesConfig = DevicesConfig()

    @property
    def reward_model(self) -> str | None:
        return self.reward.removeprefix("model:") if self.reward.startswith("model:") else None
