"""Options of an algorithm's `env` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.cluster import DevicesConfig
from nemo_rl.config.section import Arguments, Location, Section, is_custom, named_or_custom
from nemo_rl.config.services import (
    CodeConfig,
    JudgeConfig,
    RemoteConfig,
    SandboxConfig,
    SearchConfig,
    SkyRLGymConfig,
    SqlConfig,
    UserConfig,
)
from nemo_rl.config.tools import FunctionToolConfig

Scope = Literal["response", "group", "batch"]
ENVIRONMENTS = ("single_turn", "math", "code", "sql", "search", "search_code", "judge", "skyrl_gym", "reasoning_gym")


class RewardConfig(Section):
    reward: Location | None = "math"
    """`math`, your own function as `PATH.py:NAME`, or a reward model as `model:NAME`. With `rewards`, an `agent` or any
    environment but `single_turn`, it defaults to null."""
    reward_kwargs: Arguments = Field(default_factory=dict)
    """More arguments for the reward function."""
    reward_scope: Scope = "response"
    """What one call scores: a response, the group of responses to one prompt, or all that were sampled together."""
    reward_timeout: PositiveFloat = 10.0
    """Seconds for each response, after which a call is killed. Its responses rank last and are counted."""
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


class EnvChoice(Section):
    name: Annotated[str, named_or_custom(ENVIRONMENTS)] = "single_turn"
    """`single_turn`, which leaves the scoring to `reward`; `math`, `code`, `sql`, `search`, `search_code`, `judge`,
    `skyrl_gym` or `reasoning_gym`; or a class of yours as `PATH.py:NAME`."""
    kwargs: Arguments = Field(default_factory=dict)
    """The options of your own environment or agent."""
    tools: list[Location | FunctionToolConfig] = Field(default_factory=list)
    """Tools beside the environment's own: `calculator`, `python`, a function as `PATH.py:NAME`, a YAML file, an entry
    such as that file has, or the URL of an MCP server."""

    @model_validator(mode="before")
    @classmethod
    def _may_be_a_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) and cls is EnvChoice else given


class EpisodeConfig(Section):
    max_turns: PositiveInt = 10
    """Most turns of the policy in an episode. `max_episode_length` is another spelling."""
    max_episode_tokens: PositiveInt | None = None
    """Most tokens that it samples over all turns. `generation.max_new_tokens` limits each turn."""
    max_input_length: PositiveInt | None = None
    """No further turn begins on a context of more tokens. Null is all that `policy.max_seq_len` allows."""
    max_seconds: PositiveFloat = 600.0
    """Most time that an episode spends in its environment, tools or agent. Sampling, queues, servers, queries
    and the sandbox take none."""
    max_calls_per_turn: PositiveInt = 32
    """Most tool calls that are run in one turn. Each further one is answered with an error."""
    max_observation_chars: PositiveInt = 8192
    """Most characters in a tool's output, or in any other observation."""
    long_observations: Literal["middle", "left", "right", "stop"] = "middle"
    """Which part of a longer one is cut out. `stop` ends the episode instead."""
    turn_format: Literal["chat", "appended", "continued"] = "chat"
    """`chat` gives each turn the context that the template writes. `appended` keeps earlier turns as they were sampled,
    whatever the template drops. `continued` makes one response, with the observations as plain text in it."""
    close_stopped_turns: bool = True
    """Add the template's end token, untrained, after a turn that a stop string has ended."""
    sample_per_turn: bool = False
    """Train each turn as a sample of its own."""
    check_tokens: bool = False
    """Compare each turn's context with the whole chat tokenised at once, and log `token_mismatch`."""


class EnvConfig(EpisodeConfig, RewardConfig, EnvChoice):
    column: str | None = None
    """The column that chooses each row's environment from `mix`."""
    mix: dict[str, EnvChoice] = Field(default_factory=dict)
    """For each value of that column an environment's name, or its `name`, `kwargs` and `tools`."""
    agent: str | None = None
    """In place of an environment, your function as `PATH.py:NAME`, which talks to the policy through OpenAI's API."""
    on_turn: str | None = None
    """Your function as `PATH.py:NAME`, which is called after each turn and may change what came of it."""
    response_template: dict[str, Any] | None = None
    """How to read tool calls, as transformers' `parse_response` takes it. Null finds that out from the tokenizer."""
    tool_timeout: PositiveFloat = 30.0
    """Seconds for a call of a tool that is your function, after which the policy is told that it took too long."""
    max_threads: PositiveInt = 1024
    """Most calls at a time of your tools, users and agents, and of skyrl-gym."""
    max_episode_retries: NonNegativeInt = 2
    """How often an episode is played again after a service has failed it, before the run stops."""
    user: UserConfig = UserConfig()
    remote: RemoteConfig = RemoteConfig()
    sandbox: SandboxConfig = SandboxConfig()
    code: CodeConfig = CodeConfig()
    sql: SqlConfig = SqlConfig()
    search: SearchConfig = SearchConfig()
    judge: JudgeConfig = JudgeConfig()
    skyrl_gym: SkyRLGymConfig = SkyRLGymConfig()
    rewards: dict[str, RewardPartConfig] = Field(default_factory=dict)
    """Several rewards by name, in place of `reward`. Each takes the keys from `reward` to `max_calls_per_minute`, a
    `weight` in the sum (1), and a `data_source` or a list of them, to score only such rows."""
    data_source_key: str = "data_source"
    """The column that holds a row's `data_source`. A row without it goes by its data set's name."""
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
    def choices(self) -> dict[str, EnvChoice]:
        """By the column's value, or a lone one without."""
        return self.mix or {"": self}

    @property
    def gives_rewards(self) -> bool:
        """Apart from `reward` and `rewards`."""
        yours = self.agent or self.on_turn or self.user.function
        return bool(yours) or any(choice.name != "single_turn" for choice in self.choices.values())

    @property
    def has_a_reward(self) -> bool:
        return bool(self.parts) or self.gives_rewards

    @model_validator(mode="before")
    @classmethod
    def _needs_no_default_reward(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        has_others = (
            any(map(given.get, ("rewards", "mix", "agent"))) or given.get("name", "single_turn") != "single_turn"
        )
        return {"reward": None} | given if has_others else given

    @model_validator(mode="after")
    def _has_one_way_to_play(self) -> Self:
        if bool(self.column) != bool(self.mix):
            raise ValueError("column and mix go together: one names a column, the other its values' environments")
        own = {"name": self.name != "single_turn", "tools": self.tools}
        if self.mix and (key := next((key for key, is_set in (own | {"kwargs": self.kwargs}).items() if is_set), None)):
            raise ValueError(f"with mix, each of its entries has its own {key}")
        if idle := [value for value, choice in self.mix.items() if choice.kwargs and not is_custom(choice.name)]:
            raise ValueError(f"mix.{idle[0]}.kwargs: only an environment of your own takes these")
        unscored = [value for value, choice in self.mix.items() if choice.name == "single_turn"]
        if unscored and self.gives_rewards and not (self.parts or self.on_turn or self.user.function):
            raise ValueError(f"mix.{unscored[0]}: nothing would score its rows. Give it a name, or set a reward")
        own |= {"mix": self.mix, "on_turn": self.on_turn, "user": self.user.url or self.user.function}
        own["turn_format=continued"] = self.turn_format == "continued"
        if self.agent and (key := next((key for key, is_set in own.items() if is_set), None)):
            raise ValueError(f"an agent conducts the whole chat itself, so it cannot go with {key}")
        if self.check_tokens and self.turn_format == "continued":
            raise ValueError("check_tokens: a continued response is no chat that the template could write")
        return self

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
