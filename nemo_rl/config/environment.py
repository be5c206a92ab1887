"""Options of an algorithm's `env` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.cluster import DevicesConfig
from nemo_rl.config.section import Arguments, Location, Section, named_or_custom

Scope = Literal["response", "group", "batch"]


class RewardConfig(Section):
    reward: Location | None = "math"
    """`math`, your own function as `PATH.py:NAME`, or a reward model as `model:NAME`. With `rewards` or an environment
    of your own, it defaults to null."""
    reward_kwargs: Arguments = Field(default_factory=dict)
    """More arguments for the reward function."""
    reward_scope: Scope = "response"
    """What one call scores: a response, the group of responses to one prompt, or all that were sampled together."""
    reward_timeout: PositiveFloat = 10.0
    """Seconds for each response, after which a call is killed. Its responses score 0 and are counted."""
    num_workers: PositiveInt = 2
    """Processes that compute the reward."""
    max_calls_per_minute: PositiveFloat | None = None
    """Space the calls out, over all those processes, so that no more begin in a minute."""

    @property
    def model(self) -> str | None:
        return self.reward.removeprefix("model:") if self.reward and self.reward.startswith("model:") else None


class RewardPartConfig(RewardConfig):
    reward: Location = "math"
    weight: float = 1.0
    data_source: str | list[str] | None = Field(None, min_length=1)

    @property
    def sources(self) -> list[str]:
        return [self.data_source] if isinstance(self.data_source, str) else self.data_source or []

    @model_validator(mode="after")
    def _is_called(self) -> Self:
        own = (name for name in RewardConfig.model_fields if name != "reward")
        if self.model and (idle := [name for name in own if getattr(self, name) != getattr(RewardConfig(), name)]):
            raise ValueError(f"{idle[0]} is for a function, and this reward is a model")
        return self


class EnvConfig(RewardConfig):
    name: Annotated[str, named_or_custom(["single_turn"])] = "single_turn"
    """`single_turn`, which asks for one response, or a class of yours as `PATH.py:NAME`."""
    kwargs: Arguments = Field(default_factory=dict)
    """The options of your own environment."""
    rewards: dict[str, RewardPartConfig] = Field(default_factory=dict)
    """Several rewards by name, in place of `reward`. Each takes the keys from `reward` to `max_calls_per_minute`, a
    `weight` in the sum (1), and a `data_source` or a list of them, to score only such rows."""
    data_source_key: str = "data_source"
    """The column that a `data_source` is looked up in. A row without it goes by its data set's name."""
    cluster: DevicesConfig = DevicesConfig()

    @property
    def parts(self) -> dict[str, RewardPartConfig]:
        """A lone reward has no name."""
        own = {name: getattr(self, name) for name in RewardConfig.model_fields}
        return {"": RewardPartConfig.model_construct(**own)} if self.reward else self.rewards

    @property
    def reward_model(self) -> str | None:
        return next((part.model for part in self.parts.values() if part.model), None)

    @property
    def has_a_reward(self) -> bool:
        return bool(self.parts) or self.name != "single_turn"

    @model_validator(mode="before")
    @classmethod
    def _needs_no_default_reward(cls, given: Any) -> Any:
        has_others = isinstance(given, dict) and (given.get("rewards") or ".py:" in str(given.get("name")))
        return {"reward": None} | given if has_others else given

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if self.reward and self.rewards:
            raise ValueError("set reward or rewards, not both: move it among them, and set reward=null")
        if sum(bool(part.model) for part in self.rewards.values()) > 1:
            raise ValueError("rewards: a run holds one reward model; call any other from a function")
        if odd := [name for name in self.rewards if not re.fullmatch(r"[\w-]+", name)]:
            raise ValueError(f"rewards: {odd[0]!r} names a metric, so it takes only letters, digits, _ and -")
        return self


class OptionalRewardEnvConfig(EnvConfig):
    reward: Location | None = None
    """A reward to learn from beside the teacher: `math`, `PATH.py:NAME` or `model:NAME`."""
