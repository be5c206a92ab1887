"""The options of an RL method, and of its rewards, that the chosen parts do not read."""

from collections.abc import Iterator

from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.algorithms.objective import RLObjective
from nemo_rl.config.environment import EnvConfig, EpisodeConfig, RewardConfig
from nemo_rl.config.rl import RLConfig
from nemo_rl.config.section import Section, is_custom

# Why, and the keys or sections, that have no effect. In this file they lie under the algorithm's section.
Idle = Iterator[tuple[str, list[str]]]

_OF_THE_RATIO = ("clip_low", "clip_high", "dual_clip_ratio", "min_ratio", "max_ratio", "tau_pos", "tau_neg")


def idle_in_method(options: RLConfig, method: RLObjective, updates: int) -> Idle:
    """`updates` are those of one step."""
    loss, name = method.loss, options.loss.name
    always = {"name", "whiten", "min", "max", "aggregation", "normalizer"}
    read = always | _reads(method.estimator.formula)
    yield f"the estimator is {options.advantage.name}", _unread("advantage", options.advantage, read)
    read = always | _reads(loss.surrogate) | _reads(loss.chooser) | ({"anchor"} if name != "policy_gradient" else set())
    yield f"the loss is {name}", _unread("loss", options.loss, read) + ["clip_ratio"] * ("clip_low" not in read)
    if options.loss.clip_low and options.loss.clip_high:
        yield "loss.clip_low and loss.clip_high take its place", ["clip_ratio"]
    if options.loss.aggregation != "constant":
        yield "the aggregation is not constant", ["loss.normalizer"]
    if updates == 1 and options.loss.anchor == "old":
        keys = ["clip_ratio", *(f"loss.{key}" for key in _OF_THE_RATIO)]
        keys += ["loss.cov_fraction", "loss.cov_kl_coeff"] * (name == "kl_cov")
        keys += ["loss.name"] * (name in ("dual_clip", "cispo", "kl_cov", "dppo"))
        keys += ["loss.divergence"]
        yield "with one update per step the ratio is always 1 (a smaller global_batch_size makes several)", keys
    if not options.kl_coeff:
        yield "kl_coeff is 0", ["kl_estimator"]
    if not options.kl_reward.coeff:
        yield "kl_reward.coeff is 0", ["kl_reward"]
    if not options.kl_reward.target:
        yield "kl_reward.target is not set", ["kl_reward.horizon"]
    if options.resampling.method != "pow":
        yield "resampling.method is not pow", ["resampling.power"]
    if not (options.env.has_a_reward or options.kl_reward.coeff or options.shaping.overlong_buffer):
        if not method.estimator.formula.custom:
            yield "without a reward every advantage is 0, and the teacher's term comes after them", ["advantage"]
        if not (loss.teacher_coeff or loss.surrogate.custom):
            keys = _unread("loss", options.loss, {"aggregation", "normalizer"})
            yield "without a reward, the full KL to the teacher is all the loss", [*keys, "importance_sampling"]
    yield from _idle_in_rollouts(options)


def idle_in_env(env: EnvConfig) -> Idle:
    names = {choice.name for choice in env.choices.values()}
    shared = ("reward_timeout", "num_workers") if names & {"math", "reasoning_gym"} else ()
    calls = [f"env.{name}" for name in RewardConfig.model_fields if name not in ("reward", *shared)]
    if not env.reward:
        yield "env.reward is null" + ", and each of env.rewards has its own" * bool(env.rewards), calls
    elif env.model:
        yield "the reward is a model", calls
    if not env.reward_model:
        yield "the reward is no model", ["env.cluster"]
    if not (is_custom(env.name) or env.agent):
        yield "the environment is not your own", ["env.kwargs"]
    if not any(part.sources or is_custom(part.reward) for part in env.parts.values()):
        yield "no reward goes by a data_source", ["env.data_source_key"]
    yield from ((why, [f"env.{key}" for key in sorted(keys)]) for why, keys in _idle_in_episodes(env, names))


def _idle_in_episodes(env: EnvConfig, names: set[str]) -> Idle:
    tools = {tool if isinstance(tool, str) else tool.function for own in env.choices.values() for tool in own.tools}
    is_yours = any(map(is_custom, names))
    readers = {name: {name} for name in ("code", "sql", "judge", "skyrl_gym")} | {"search": {"search", "search_code"}}
    for section in (section for section, own in readers.items() if not own & names):
        yield f"no environment is {section}", [section]
    if not (runs_code := "python" in tools or names & {"code", "search_code", "reasoning_gym", "skyrl_gym"}):
        yield "nothing runs a model's code", ["sandbox"]
    if env.sandbox.url:
        yield "the server has its own limits", ["sandbox.max_processes", "sandbox.max_concurrent"]
    if env.sandbox.backend == "unprotected":
        yield "only bubblewrap counts them", ["sandbox.max_processes"]
    has_servers = any(".py:" not in tool for tool in tools - {"calculator", "python"})
    if not (has_servers or env.user.url or env.search.url or "judge" in names or (runs_code and env.sandbox.url)):
        yield "no server is called", ["remote"]
    if not env.user.url:
        yield "user.url is not set", [f"user.{key}" for key in ("model", "api_key", "request", "prompt")]
    if not env.user.function:
        yield "user.function is not set", ["user.kwargs"]
    if not (has_tools := tools or is_yours or names & {"sql", "search", "search_code"}):
        yield "the environment has no tools", ["tool_timeout", *["response_template"] * (not env.agent)]
    if env.agent:
        yield (
            "the agent writes its own observations",
            ["max_observation_chars", "long_observations", "max_calls_per_turn"],
        )
    if not (has_tools or env.agent or env.on_turn or env.user.url or env.user.function or "skyrl_gym" in names):
        yield "an episode has one turn", [*EpisodeConfig.model_fields.keys() - {"max_episode_tokens"}, "max_threads"]


def _idle_in_rollouts(options: RLConfig) -> Idle:
    if not options.shaping.overlong_buffer:
        yield "shaping.overlong_buffer is 0", ["shaping.overlong_penalty"]
    if options.dynamic_sampling.mode == "none":
        yield "dynamic_sampling.mode is none", ["dynamic_sampling"]
    if options.dynamic_sampling.mode != "replace":
        yield "dynamic_sampling.mode is not replace", ["dynamic_sampling.min_replace_ratio"]
    if not options.fire.enabled:
        yield "fire.enabled is false", ["fire"]


def _reads(formula: Formula | None) -> set[str]:
    if formula is None:
        return set()
    return {"kwargs"} if formula.custom else formula.reads


def _unread(section: str, options: Section, read: set[str]) -> list[str]:
    return [f"{section}.{name}" for name in type(options).model_fields if name not in read]
