"""The options of an RL method, and of its rewards, that the chosen parts do not read."""

from collections.abc import Iterator

from nemo_rl.algorithms.formula import Formula
from nemo_rl.algorithms.rl.method import Method
from nemo_rl.config.environment import EnvConfig, RewardConfig
from nemo_rl.config.rl import RLConfig
from nemo_rl.config.section import Section, is_custom

# Why, and the keys under the algorithm's section.
Idle = Iterator[tuple[str, list[str]]]

_OF_THE_RATIO = ("clip_low", "clip_high", "dual_clip_ratio", "min_ratio", "max_ratio", "tau_pos", "tau_neg")


def idle_in_method(options: RLConfig, method: Method, updates: int) -> Idle:
    """`updates` are those of one step."""
    loss, name = method.loss, options.loss.name
    always = {"name", "whiten", "min", "max", "aggregation", "normalizer"}
    read = always | _reads(method.estimator.formula)
    yield f"the estimator is {options.advantage.name}", _unread("advantage", options.advantage, read)
    read = always | _reads(loss.surrogate) | _reads(loss.chooser)
    yield f"the loss is {name}", _unread("loss", options.loss, read) + ["clip_ratio"] * ("clip_low" not in read)
    if options.loss.clip_low and options.loss.clip_high:
        yield "loss.clip_low and loss.clip_high take its place", ["clip_ratio"]
    if options.loss.aggregation != "constant":
        yield "the aggregation is not constant", ["loss.normalizer"]
    if updates == 1:
        keys = ["clip_ratio", *(f"loss.{key}" for key in _OF_THE_RATIO)]
        keys += ["loss.cov_fraction", "loss.cov_kl_coeff"] * (name == "kl_cov")
        keys += ["loss.name"] * (name in ("dual_clip", "cispo", "kl_cov"))
        yield "with one update per step the ratio is always 1 (a smaller global_batch_size makes several)", keys
    if not options.kl_coeff:
        yield "kl_coeff is 0", ["kl_estimator"]
    if not options.kl_reward.coeff:
        yield "kl_reward.coeff is 0", ["kl_reward"]
    if not options.kl_reward.target:
        yield "kl_reward.target is not set", ["kl_reward.horizon"]
    if options.resampling.method != "pow":
        yield "resampling.method is not pow", ["resampling.power"]
    yield from _idle_in_rollouts(options)


def idle_in_env(env: EnvConfig) -> Idle:
    calls = [name for name in RewardConfig.model_fields if name != "reward"]
    if not env.reward:
        yield "env.reward is null, and each of env.rewards has its own", [f"env.{name}" for name in calls]
    elif env.model:
        yield "the reward is a model", [f"env.{name}" for name in calls]
    if not env.reward_model:
        yield "the reward is no model", ["env.cluster"]
    if not is_custom(env.name):
        yield "the environment is not your own", ["env.kwargs"]
    if not any(part.sources for part in env.rewards.values()):
        yield "none of env.rewards has a data_source", ["env.data_source_key"]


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
