"""The models of a run: what each is made from, which devices it is on, and how it is laid out over them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nemo_rl.config.parallel import DTensorConfig, Layout, OffloadConfig
from nemo_rl.config.rl import RLConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.models.lora_start import settled_lora
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.layout import layout_fits
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.recipe import Recipe
from nemo_rl.runtime.plan.four_bit import keeping_four_bits
from nemo_rl.runtime.plan.placement import Placement, offloads_by_default
from nemo_rl.runtime.plan.trainer import plan_budget, trained_spec
from nemo_rl.seeds import derive_seed


@dataclass(frozen=True)
class Role:
    """One model of a run: the policy, the reference, the critic, the teacher or the reward model."""

    name: str
    home: str  # the role whose devices it is on
    spec: ModelSpec
    budget: Budget
    is_the_policy: bool = False  # with its adapter off, so that it has no weights of its own


def recipes_for(
    config: RunConfig, policy: Recipe, pin: Callable[[str, str], str], *, with_reference: bool
) -> dict[str, Recipe]:
    """Return what each role's model is made from. `pin` takes a model's name and its key, and pins its version."""
    recipes = {"policy": policy}
    if with_reference:  # whose adapter changes nothing until it is refreshed
        recipes["reference"] = replace(policy, lora=policy.lora.model_copy(update={"init_from": None}))
    if config.algorithm == "ppo":
        critic = config.ppo.critic
        key = "ppo.critic.model_name"
        base = Recipe(pin(critic.model_name, key)) if critic.model_name else policy
        recipes["critic"] = Recipe(
            base.name,
            key,
            head="scalar",
            new_tokens=base.new_tokens,
            lora=settled_lora(critic.lora, "ppo.critic"),
            lora_reaches_experts=policy.lora_reaches_experts,
            seed=derive_seed(config.seed, "critic"),
            overrides=base.overrides | critic.hf_config_overrides,
            processor_kwargs=policy.processor_kwargs,
            form=policy.form,
        )
    if teacher := config.teacher:
        key = f"{config.algorithm}.teacher.model_name"
        initial = policy  # which teaches itself, with a hint
        if teacher.model_name:
            initial = Recipe(pin(teacher.model_name, key), processor_kwargs=policy.processor_kwargs, form=policy.form)
        recipes["teacher"] = replace(initial, key=key, overrides=initial.overrides | teacher.hf_config_overrides)
    if config.generates and config.env.reward_model:
        key = f"{config.algorithm}.env.reward"
        recipes["reward"] = Recipe(pin(config.env.reward_model, key), key, head="scalar")
    return recipes


def model_specs(
    config: RunConfig, shapes: Placement, recipes: dict[str, Recipe], engine: str | None
) -> dict[str, Role]:
    """Return each role's model, devices and micro-batches. `engine` is the backend that samples, if any does."""
    roles: dict[str, Role] = {}
    for name, recipe in recipes.items():
        home = name if name in shapes else "policy"
        spec = _spec(config, name, recipe, has_own_devices=home != "policy")
        if name == "teacher" and config.teacher_is_the_policy:
            roles[name] = _as_the_policy(name, spec, roles["policy"])
            continue
        if name == "reward" and not layout_fits(spec, shapes[home]):
            spec = replace(spec, layout=DTensorConfig())
        spec = keeping_four_bits(name, spec, is_evaluation=config.algorithm == "eval")
        if spec.offload.parameters is None:
            is_offloaded = offloads_by_default(shapes, home, engine) if engine else False
            spec = replace(spec, offload=spec.offload.model_copy(update={"parameters": is_offloaded}))
        roles[name] = Role(name, home, spec, _budget(config, name, shapes[home]))
    return roles


def _as_the_policy(name: str, spec: ModelSpec, policy: Role) -> Role:
    """Return a frozen role that runs on the policy's weights, in its layout, with its adapter off."""
    recipe = replace(policy.spec.recipe, key=spec.recipe.key)
    spec = replace(spec, recipe=recipe, layout=policy.spec.layout, offload=OffloadConfig(parameters=False))
    return replace(policy, name=name, spec=spec, is_the_policy=True)


def _spec(config: RunConfig, role: str, recipe: Recipe, has_own_devices: bool) -> ModelSpec:
    policy = config.policy
    critic = config.ppo.critic
    temperature = config.generation.temperature if isinstance(config.training, RLConfig) else 1.0
    frozen = ModelSpec(recipe, policy.precision, temperature, layout=_layout(config, role, has_own_devices))
    if role == "policy" and config.algorithm == "eval":
        return replace(frozen, offload=OffloadConfig(parameters=policy.offload.parameters))
    if role == "policy":
        return trained_spec(frozen, policy, config.training)
    if role == "critic":
        return trained_spec(frozen, critic, critic)
    is_offloaded = getattr(policy.offload, "reward_model" if role == "reward" else role)
    reads_hints = bool(role == "teacher" and config.teacher and config.teacher.hint)
    return replace(frozen, offload=OffloadConfig(parameters=is_offloaded), reads_hints=reads_hints)


def _layout(config: RunConfig, role: str, has_own_devices: bool) -> Layout:
    """Return a role's parallel layout.

    A model that need not follow the policy gets plain FSDP over all its workers, which fits any family and size.
    `model_specs` also gives that to a reward model that the policy's layout does not fit.
    """
    if role == "critic" and (has_own_devices or not config.ppo.critic.layout.is_default):
        return config.ppo.critic.layout
    is_exact_teacher = role == "teacher" and config.teacher is not None and config.teacher.is_exact
    follows_the_policy = role in ("policy", "reference", "critic", "reward") or is_exact_teacher
    if follows_the_policy and not has_own_devices and config.algorithm != "eval":
        return config.policy.layout
    return DTensorConfig()


def _budget(config: RunConfig, role: str, shape: ClusterShape) -> Budget:
    """Return the limit on a role's micro-batches. A `micro_batch_size` takes the place of the limit in tokens."""
    if role == "critic":
        return plan_budget(config.ppo.critic, config.ppo.critic.micro_batch_size, shape)
    if role == "reward" or config.algorithm == "eval" or not config.training.micro_batch_size:
        return plan_budget(config.policy, None, shape)
    samples_per_row = 2 if config.algorithm in ("dpo", "rm") else 1
    return plan_budget(config.policy, config.training.micro_batch_size * samples_per_row, shape)
