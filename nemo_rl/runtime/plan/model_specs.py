"""The models of a run: what each is made from, and where and how it is held. A plan and a launch read the same."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nemo_rl.config.parallel import DTensorConfig, Layout, OffloadConfig
from nemo_rl.config.policy import ModelConfig
from nemo_rl.config.rl import RLConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.recipe import Recipe
from nemo_rl.runtime.plan.placement import Placement, holds_a_reference, parks
from nemo_rl.runtime.plan.trainer import plan_budget, trained_spec
from nemo_rl.seeds import derive_seed


@dataclass(frozen=True)
class Role:
    name: str
    home: str  # the role whose devices it is on
    spec: ModelSpec
    budget: Budget


def recipes_for(config: RunConfig, policy: Recipe, pin: Callable[[str, str], str]) -> dict[str, Recipe]:
    """Return what each role's model is made from. `pin` takes a model's name and its key."""
    recipes, own = {"policy": policy}, config.algorithm
    if holds_a_reference(config):
        recipes["reference"] = policy
    if own == "ppo":
        critic, key = config.ppo.critic, "ppo.critic.model_name"
        base = Recipe(pin(critic.model_name, key)) if critic.model_name else policy
        seed, overrides = derive_seed(config.seed, "critic"), base.overrides | critic.hf_config_overrides
        recipes["critic"] = Recipe(base.name, key, "scalar", base.new_tokens, critic.lora, seed, (), overrides)
    if own == "distill":
        teacher, key = config.distill.teacher, "distill.teacher.model_name"
        name, overrides = pin(str(teacher.model_name), key), teacher.hf_config_overrides
        recipes["teacher"] = Recipe(name, key, overrides=overrides, processor_kwargs=policy.processor_kwargs)
    if config.samples and (judge := config.env.reward_model):
        recipes["reward"] = Recipe(pin(judge, f"{own}.env.reward"), f"{own}.env.reward", "scalar")
    return recipes


def model_specs(
    config: RunConfig, shapes: Placement, recipes: dict[str, Recipe], engine: str | None
) -> dict[str, Role]:
    """Return each role's model, devices and micro-batches. `engine` is the backend that samples, if any does."""
    roles = {}
    for name, recipe in recipes.items():
        home = name if name in shapes else "policy"
        spec = _spec(config, name, recipe, is_apart=home != "policy")
        if spec.offload.parameters is None:
            parked = parks(shapes, home, engine) if engine else False
            spec = replace(spec, offload=spec.offload.model_copy(update={"parameters": parked}))
        roles[name] = Role(name, home, spec, plan_budget(*_micro_batches(config, name), shapes[home]))
    return roles


def _spec(config: RunConfig, role: str, recipe: Recipe, is_apart: bool) -> ModelSpec:
    policy, critic = config.policy, config.ppo.critic
    temperature = config.generation.temperature if isinstance(config.training, RLConfig) else 1.0
    frozen = ModelSpec(recipe, policy.precision, temperature, layout=_layout(config, role, is_apart))
    if role == "policy" and config.algorithm == "eval":
        return replace(frozen, offload=OffloadConfig(parameters=policy.offload.parameters))
    if role == "policy":
        return trained_spec(frozen, policy, config.training)
    if role == "critic":
        return trained_spec(frozen, critic, critic)
    parked = getattr(policy.offload, "reward_model" if role == "reward" else role)
    return replace(frozen, offload=OffloadConfig(parameters=parked))


def _layout(config: RunConfig, role: str, is_apart: bool) -> Layout:
    """A frozen model may be of any family and size, so it is only sharded over all its workers, which always fits."""
    if role == "critic" and (is_apart or not config.ppo.critic.layout.is_default):
        return config.ppo.critic.layout
    is_exact_teacher = role == "teacher" and config.distill.teacher.estimator == "full"
    follows = role in ("policy", "reference", "critic") or is_exact_teacher
    return config.policy.layout if follows and not is_apart and config.algorithm != "eval" else DTensorConfig()


def _micro_batches(config: RunConfig, role: str) -> tuple[ModelConfig, int | None]:
    """Whose token budget it has, and the samples that take its place."""
    if role == "critic":
        return config.ppo.critic, config.ppo.critic.micro_batch_size
    if role == "reward" or config.algorithm == "eval" or not (rows := config.training.micro_batch_size):
        return config.policy, None
    return config.policy, rows * (2 if config.algorithm in ("dpo", "rm") else 1)
