"""Options of an algorithm's `env` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.cluster import DevicesConfig
from nemo_rl.config.conditions import NO_REWARD_MODEL
from nemo_rl.config.marks import BY_CONTENT, COMMON, SAME_RESULT, Context, UnusedIf
from nemo_rl.config.section import Arguments, Location, Section, is_custom, named_or_custom
from nemo_rl.config.services import (
    CodeConfig,
    JudgeConfig,
    NemoGymConfig,
    OpenEnvConfig,
    RemoteConfig,
    SandboxConfig,
    SearchConfig,
    SkyRLGymConfig,
    SqlConfig,
    UserConfig,
    VerifiersConfig,
)
from nemo_rl.config.tools import FunctionToolConfig

Scope = Literal["response", "group", "batch"]
ENVIRONMENTS: tuple[str, ...] = ("single_turn", "math", "code", "sql", "search", "search_code", "judge")
HARNESSES = ("verifiers", "nemo_gym")  # which conduct an episode's whole chat, as an agent does
ENVIRONMENTS += ("skyrl_gym", "reasoning_gym", "openenv", *HARNESSES)


def _only_for(*environments: str) -> UnusedIf:
    """Mark a section that only these environments read."""
    reason = f"no environment is {' or '.join(environments)}"
    return UnusedIf(reason, lambda run: not run.section.uses(*environments))


def _has_no_reward_function(run: Context) -> bool:
    return not run.section.reward or bool(run.section.model)


def _ignores_data_sources(run: Context) -> bool:
    # A function of the user's may ask for the row's data source.
    return not any(part.sources or is_custom(part.reward) for part in run.section.parts.values())


_NO_REWARD_FUNCTION = UnusedIf("{section}.reward is null or a model", _has_no_reward_function)
_NO_REWARD_PROCESSES = UnusedIf(
    "{section}.reward is null or a model, and no environment is math or reasoning_gym",
    lambda run: _has_no_reward_function(run) and not run.section.uses("math", "reasoning_gym"),
)
_NO_DATA_SOURCES = UnusedIf("no reward depends on a row's data_source", _ignores_data_sources)
_BUILT_IN_ENVIRONMENT = UnusedIf(
    "neither the environment nor an agent is your own",
    lambda run: not (is_custom(run.section.name) or run.section.agent),
)
_ONE_TURN = UnusedIf("an episode has only one turn", lambda run: not run.section.is_multi_turn)
_AGENT = UnusedIf("an agent writes the observations", lambda run: run.section.has_an_agent)
_NO_TOOLS = UnusedIf("the environment has no tools", lambda run: not run.section.may_have_tools)
_NO_TOOLS_OR_AGENT = UnusedIf(
    "there are no tools and no agent", lambda run: not (run.section.may_have_tools or run.section.has_an_agent)
)
_NO_CODE = UnusedIf("nothing runs code that the model wrote", lambda run: not run.section.runs_code)
_NO_SERVER = UnusedIf("no server is called", lambda run: not run.section.calls_a_server)


class RewardConfig(Section):
    """One reward, and how its function is called."""

    reward: Annotated[Location | None, COMMON, BY_CONTENT] = "math"
    """The reward: `math`, your own function as `PATH.py:NAME`, or a reward model as `model:NAME`. It defaults to null
    if `rewards` or `agent` is set, or the environment is not `single_turn`."""
    reward_kwargs: Annotated[Arguments, _NO_REWARD_FUNCTION] = Field(default_factory=dict)
    """Keyword arguments for the reward function."""
    reward_scope: Annotated[Scope, _NO_REWARD_FUNCTION] = "response"
    """What one call of the function scores: one response, the group of responses to one prompt, or the whole batch that
    was sampled together."""
    reward_timeout: Annotated[PositiveFloat, _NO_REWARD_PROCESSES] = 10.0
    """Seconds allowed for each response, after which the call is killed. Its responses then rank last, and are
    counted."""
    num_workers: Annotated[PositiveInt, _NO_REWARD_PROCESSES, SAME_RESULT] = 2
    """The number of processes that compute the reward."""
    max_calls_per_minute: Annotated[PositiveFloat | None, _NO_REWARD_FUNCTION, SAME_RESULT] = None
    """A rate limit on the calls of the reward function, over all its processes."""

    @property
    def model(self) -> str | None:
        """The name of the reward model, if the reward is one."""
        if self.reward and self.reward.startswith("model:"):
            return self.reward.removeprefix("model:")
        return None


class RewardPartConfig(RewardConfig):
    """One entry of `env.rewards`."""

    reward: Annotated[Location, BY_CONTENT] = "math"
    weight: float = 1.0
    data_source: str | list[str] | None = Field(None, min_length=1)

    @property
    def sources(self) -> list[str]:
        """The data sources whose rows this reward scores. An empty list means all."""
        return [self.data_source] if isinstance(self.data_source, str) else self.data_source or []

    @model_validator(mode="after")
    def _refuse_function_options_for_a_model(self) -> Self:
        if self.model:
            for name in RewardConfig.model_fields:
                if name != "reward" and getattr(self, name) != getattr(RewardConfig(), name):
                    raise ValueError(f"{name} is for a function, and this reward is a model")
        return self


class EnvChoice(Section):
    """An environment with its arguments and tools."""

    name: Annotated[str, named_or_custom(ENVIRONMENTS)] = "single_turn"
    """The environment: `single_turn`, which leaves the scoring to `reward`; `math`, `code`, `sql`, `search`,
    `search_code`, `judge`, `skyrl_gym`, `reasoning_gym`, `openenv`, `verifiers` or `nemo_gym`; or your own class as
    `PATH.py:NAME`."""
    kwargs: Annotated[Arguments, _BUILT_IN_ENVIRONMENT] = Field(default_factory=dict)
    """Keyword arguments for your own environment or agent."""
    tools: list[Location | FunctionToolConfig] = Field(default_factory=list)
    """Tools in addition to the environment's own. Each is `calculator`, `python`, a function as `PATH.py:NAME`, a YAML
    file of tools, one entry of such a file, or the URL of an MCP server."""

    @model_validator(mode="before")
    @classmethod
    def _may_be_a_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) and cls is EnvChoice else given


class EpisodeConfig(Section):
    """The limits and the format of an episode with several turns."""

    max_turns: Annotated[PositiveInt, _ONE_TURN] = 10
    """The maximum number of turns that the policy takes in an episode. `max_episode_length` is another spelling."""
    max_episode_tokens: PositiveInt | None = None
    """The maximum number of tokens that the policy samples over all turns. `generation.max_new_tokens` limits each
    turn."""
    max_input_length: Annotated[PositiveInt | None, _ONE_TURN] = None
    """No further turn begins once the context has more tokens than this. Null allows all that `policy.max_seq_len`
    does."""
    max_seconds: Annotated[PositiveFloat, _ONE_TURN] = 600.0
    """The maximum time that an episode spends in its environment, tools or agent. Time spent on sampling, queues,
    servers, queries and the sandbox does not count."""
    max_calls_per_turn: Annotated[PositiveInt, _AGENT, _ONE_TURN] = 32
    """The maximum number of tool calls that are run in one turn. Each further call is answered with an error."""
    max_observation_chars: Annotated[PositiveInt, _AGENT, _ONE_TURN] = 8192
    """The maximum number of characters in a tool's output or any other observation."""
    long_observations: Annotated[Literal["middle", "left", "right", "stop"], _AGENT, _ONE_TURN] = "middle"
    """Which part of a longer observation is cut out. `stop` ends the episode instead."""
    turn_format: Annotated[Literal["chat", "appended", "continued"], _ONE_TURN] = "chat"
    """`chat` gives each turn the context that the chat template writes. `appended` keeps earlier turns as they were
    sampled, even what the template would drop. `continued` makes the episode one response, with the observations as
    plain text in it."""
    close_stopped_turns: Annotated[bool, _ONE_TURN] = True
    """After a turn that ended on a stop string, add the template's end token. That token is not trained."""
    sample_per_turn: Annotated[bool, _ONE_TURN] = False
    """Train each turn as a sample of its own."""
    check_tokens: Annotated[bool, _ONE_TURN, SAME_RESULT] = False
    """Compare each turn's context with the whole chat tokenised at once, and log `token_mismatch`."""


class EnvConfig(EpisodeConfig, RewardConfig, EnvChoice):
    """The environment that the policy acts in, and the rewards that score it."""

    column: str | None = None
    """The column that chooses each row's environment from `mix`."""
    mix: dict[str, EnvChoice] = Field(default_factory=dict)
    """Maps each value of `column` to an environment's name, or to a section with its `name`, `kwargs` and `tools`."""
    agent: str | None = None
    """Your own agent function as `PATH.py:NAME`, instead of an environment. It talks to the policy through an
    OpenAI-compatible API."""
    on_turn: str | None = None
    """Your own function as `PATH.py:NAME`, which is called after each turn and may change the turn's outcome."""
    response_template: Annotated[dict[str, Any] | None, _NO_TOOLS_OR_AGENT] = None
    """How to parse tool calls, in the form that transformers' `parse_response` takes. Null works it out from the
    tokenizer."""
    tool_timeout: Annotated[PositiveFloat, _NO_TOOLS] = 30.0
    """Seconds allowed for one call of your own tool function, after which the policy is told that it took too long."""
    max_threads: Annotated[PositiveInt, _ONE_TURN, SAME_RESULT] = 1024
    """The maximum number of simultaneous calls of your tools, users and agents, and of skyrl-gym."""
    max_episode_retries: Annotated[NonNegativeInt, SAME_RESULT] = 2
    """How many times an episode is retried after a service has failed, before the run stops."""
    user: UserConfig = UserConfig()
    remote: Annotated[RemoteConfig, _NO_SERVER, SAME_RESULT] = RemoteConfig()
    sandbox: Annotated[SandboxConfig, _NO_CODE] = SandboxConfig()
    code: Annotated[CodeConfig, _only_for("code")] = CodeConfig()
    sql: Annotated[SqlConfig, _only_for("sql")] = SqlConfig()
    search: Annotated[SearchConfig, _only_for("search", "search_code")] = SearchConfig()
    judge: Annotated[JudgeConfig, _only_for("judge")] = JudgeConfig()
    skyrl_gym: Annotated[SkyRLGymConfig, _only_for("skyrl_gym")] = SkyRLGymConfig()
    openenv: Annotated[OpenEnvConfig, _only_for("openenv")] = OpenEnvConfig()
    verifiers: Annotated[VerifiersConfig, _only_for("verifiers")] = VerifiersConfig()
    nemo_gym: Annotated[NemoGymConfig, _only_for("nemo_gym")] = NemoGymConfig()
    rewards: dict[str, RewardPartConfig] = Field(default_factory=dict)
    """Several rewards by name, instead of `reward`. Each takes the keys from `reward` to `max_calls_per_minute`, a
    `weight` in the sum (default 1), and a `data_source` or a list of them, to score only those rows."""
    data_source_key: Annotated[str, _NO_DATA_SOURCES] = "data_source"
    """The column that holds a row's `data_source`. For a row without it, the name of its data set is used."""
    cluster: Annotated[DevicesConfig, NO_REWARD_MODEL, SAME_RESULT] = DevicesConfig()

    @property
    def parts(self) -> dict[str, RewardPartConfig]:
        """All rewards by name. A single `reward` has the empty name."""
        own = {name: getattr(self, name) for name in RewardConfig.model_fields}
        return {"": RewardPartConfig.model_construct(**own)} if self.reward else self.rewards

    @property
    def reward_model(self) -> str | None:
        """The name of the reward model, if one of the rewards is a model."""
        return next((part.model for part in self.parts.values() if part.model), None)

    @property
    def choices(self) -> dict[str, EnvChoice]:
        """The environments by their value of `column`. Without `mix`, the only one has the empty name."""
        return self.mix or {"": self}

    @property
    def gives_rewards(self) -> bool:
        """Whether the environment, an agent or a hook can give rewards, apart from `reward` and `rewards`."""
        yours = self.agent or self.on_turn or self.user.function
        return bool(yours) or any(choice.name != "single_turn" for choice in self.choices.values())

    @property
    def has_a_reward(self) -> bool:
        return bool(self.parts) or self.gives_rewards

    @property
    def has_an_agent(self) -> bool:
        """Whether another program conducts the chat, and calls the policy through the endpoint."""
        return bool(self.agent) or self.name in HARNESSES

    def uses(self, *environments: str) -> bool:
        """Return whether any row is played in one of these environments."""
        return any(choice.name in environments for choice in self.choices.values())

    @property
    def listed_tools(self) -> list[str]:
        """The entries of `tools` of all environments. One that is a section is given by its `function`."""
        tools = [tool for choice in self.choices.values() for tool in choice.tools]
        return [tool.function if isinstance(tool, FunctionToolConfig) else tool for tool in tools]

    @property
    def may_have_tools(self) -> bool:
        """Whether tools are listed or an environment brings its own, as one of the user's might."""
        has_custom_environment = any(is_custom(choice.name) for choice in self.choices.values())
        return bool(self.listed_tools) or has_custom_environment or self.uses("sql", "search", "search_code", "openenv")

    @property
    def is_multi_turn(self) -> bool:
        """Whether anything can answer the policy, so that it takes another turn."""
        has_a_partner = bool(self.has_an_agent or self.on_turn or self.user.url or self.user.function)
        return has_a_partner or self.may_have_tools or self.uses("skyrl_gym")

    @property
    def runs_code(self) -> bool:
        """Whether anything that the model writes is run in the sandbox."""
        environments = ("code", "search_code", "reasoning_gym", "skyrl_gym", "verifiers")
        return "python" in self.listed_tools or self.uses(*environments)

    @property
    def calls_a_server(self) -> bool:
        """Whether an episode may call a judge, a simulated user, a retriever, a remote sandbox or an MCP server."""
        for tool in self.listed_tools:
            if tool not in ("calculator", "python") and not is_custom(tool):  # a URL, or a file that may list servers
                return True
        if self.runs_code and self.sandbox.url:
            return True
        return bool(self.user.url or self.search.url) or self.uses("judge", "openenv")

    @model_validator(mode="before")
    @classmethod
    def _drop_the_default_reward(cls, given: Any) -> Any:
        """The default reward, `math`, is only for a config that names nothing else that scores."""
        if not isinstance(given, dict):
            return given
        has_others = (
            any(map(given.get, ("rewards", "mix", "agent"))) or given.get("name", "single_turn") != "single_turn"
        )
        return {"reward": None} | given if has_others else given

    @model_validator(mode="after")
    def _check_mix(self) -> Self:
        if bool(self.column) != bool(self.mix):
            raise ValueError("column and mix go together: one names a column, the other its values' environments")
        if not self.mix:
            return self
        for key, is_set in {"name": self.name != "single_turn", "tools": self.tools, "kwargs": self.kwargs}.items():
            if is_set:
                raise ValueError(f"with mix, each of its entries has its own {key}")
        scores_every_row = self.parts or self.on_turn or self.user.function
        for value, choice in self.mix.items():
            if choice.name in HARNESSES:
                raise ValueError(f"mix.{value}: {choice.name} conducts the whole chat itself, so it cannot be mixed")
            if choice.kwargs and not is_custom(choice.name):
                raise ValueError(f"mix.{value}.kwargs: only an environment of your own takes these")
            if choice.name == "single_turn" and self.gives_rewards and not scores_every_row:
                raise ValueError(f"mix.{value}: nothing would score its rows. Give it a name, or set a reward")
        return self

    @model_validator(mode="after")
    def _check_turns(self) -> Self:
        replaced_by_an_agent = {
            "name": self.agent and self.name != "single_turn",
            "tools": self.tools,
            "mix": self.mix,
            "on_turn": self.on_turn,
            "user": self.user.url or self.user.function,
            "turn_format=continued": self.turn_format == "continued",
        }
        for key, is_set in replaced_by_an_agent.items():
            if self.has_an_agent and is_set:
                conductor = "an agent" if self.agent else self.name
                raise ValueError(f"{conductor} conducts the whole chat itself, so it cannot go with {key}")
        if self.uses("openenv") and (self.user.url or self.user.function):
            raise ValueError("an OpenEnv server ends its episodes itself, so it cannot go with user")
        if self.check_tokens and self.turn_format == "continued":
            raise ValueError("check_tokens: with turn_format=continued there is no chat to compare the tokens with")
        return self

    @model_validator(mode="after")
    def _names_its_environment(self) -> Self:
        if self.uses("openenv") and not self.openenv.url:
            raise ValueError("the environment openenv needs openenv.url")
        if self.uses("verifiers") and not self.verifiers.id:
            raise ValueError("the environment verifiers needs verifiers.id")
        if self.uses("nemo_gym") and not self.nemo_gym.config:
            raise ValueError("the environment nemo_gym needs nemo_gym.config, with Gym's `config_paths`")
        return self

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        if self.reward and self.rewards:
            raise ValueError("set reward or rewards, not both: move the reward into rewards, and set reward=null")
        if sum(bool(part.model) for part in self.rewards.values()) > 1:
            raise ValueError("rewards: a run holds one reward model; call any other from a function")
        if odd := [name for name in self.rewards if not re.fullmatch(r"[\w-]+", name)]:
            raise ValueError(f"rewards: {odd[0]!r} names a metric, so it takes only letters, digits, _ and -")
        return self


class OptionalRewardEnvConfig(EnvConfig):
    """The environment of distillation, which needs no reward."""

    reward: Annotated[Location | None, BY_CONTENT] = None
    """A reward to learn from in addition to the teacher: `math`, `PATH.py:NAME` or `model:NAME`."""
