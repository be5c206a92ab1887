"""The one function that turns a config into a plan, for training, evaluation and `nemo-rl plan` alike."""

import json
from dataclasses import asdict, replace

import torch

from nemo_rl.algorithms.objective import RLObjective, SupervisedObjective
from nemo_rl.config.rl import RLConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.config.supervised import DPOConfig, KTOConfig, RMConfig, SFTConfig
from nemo_rl.models.copies import pin_model
from nemo_rl.models.four_bit.settings import expected_layers
from nemo_rl.models.generation.layout import check_replicas
from nemo_rl.models.huggingface import load_model_config, skeleton
from nemo_rl.models.lora import Lora
from nemo_rl.models.lora_start import settled_lora
from nemo_rl.models.policy.layout import check_sizes
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.remote_code import trusting
from nemo_rl.models.sizes import ModelSizes
from nemo_rl.runtime.plan.critic_and_teacher import check_critic_and_teacher, checked_recipes
from nemo_rl.runtime.plan.form import choose_form
from nemo_rl.runtime.plan.model import ModelPlan, head_of, max_seq_len
from nemo_rl.runtime.plan.model_specs import Role, model_specs, recipes_for
from nemo_rl.runtime.plan.placement import Placement, engine_shape, holds_a_reference, place, policy_shape
from nemo_rl.runtime.plan.resumed import lora_reaches_experts
from nemo_rl.runtime.plan.run_plan import RunPlan
from nemo_rl.runtime.plan.sampling import check_length_limits, checked_engine, choose_engine
from nemo_rl.runtime.plan.steps import check_updates
from nemo_rl.runtime.plan.trainer import plan_shape

_ELSEWHERE = "elsewhere:1"  # a stand-in Ray address: with one, devices are not checked against this machine's


class ModelConfigs:
    """Reads only the models' configs, for a run on any machine. It remembers them, as proposals try many plans.

    `with_gpus` says that the machine has GPUs, even if this one does not.
    """

    def __init__(self, *, with_gpus: bool = False) -> None:
        self.with_gpus = with_gpus
        self._pinned: dict[str, str] = {}
        self._sizes: dict[str, ModelSizes] = {}

    def pin(self, name: str, key: str) -> str:
        """Pin a model's name to one version of its files."""
        if name not in self._pinned:
            self._pinned[name] = pin_model(name, key)
        return self._pinned[name]

    def sizes(self, recipe: Recipe) -> ModelSizes:
        """Return the sizes of a recipe's model, from a copy without weights."""
        key = json.dumps(asdict(recipe), default=repr)
        if key not in self._sizes:
            model = skeleton(recipe.config())
            lora = Lora(recipe, model) if recipe.lora.rank else None
            self._sizes[key] = ModelSizes.of(model, lora, expected_layers(recipe, model))
        return self._sizes[key]

    def sizes_by_role(self, roles: dict[str, Role]) -> dict[str, ModelSizes]:
        return {name: self.sizes(role.spec.recipe) for name, role in roles.items()}


def make_plan(config: RunConfig, models: ModelPlan | ModelConfigs) -> RunPlan:
    """Settle a run's objective, models, devices and engine, and refuse what cannot work.

    A launch passes the policy from `plan_model`, and the plan is then also checked against the tokenizers, this
    machine and its packages. `nemo-rl plan` passes `ModelConfigs`, which needs none of those.
    """
    with trusting(config.policy.trust_remote_code):
        if isinstance(models, ModelPlan):
            return _plan_for_launch(config, models)
        return _plan_from_configs(config, models)


def _plan_for_launch(config: RunConfig, model: ModelPlan) -> RunPlan:
    """Plan a run that is about to start on this machine."""
    objective = make_objective(config)
    if objective:
        objective.try_out()
    policy = model.recipe
    shapes = place(config, plan_shape(config, policy) if objective else policy_shape(config))

    engine = None
    if config.generates:
        check_length_limits(config, model.max_seq_len)
        engine = choose_engine(config, policy, model.max_seq_len, shapes)
        engine = checked_engine(engine, model, shapes)
        check_replicas(engine, engine_shape(shapes).world_size)
        policy = engine.recipe

    recipes = checked_recipes(config, model, policy, with_reference=holds_a_reference(config, objective))
    roles = model_specs(config, shapes, recipes, engine.backend if engine else None)
    engine = replace(engine, recipe=roles["policy"].spec.recipe) if engine else None
    sizes = ModelConfigs().sizes_by_role(roles)
    check_critic_and_teacher(config, model, roles, shapes)
    return RunPlan(config, objective, shapes, list(roles.values()), sizes, engine, model.max_seq_len)


def _plan_from_configs(config: RunConfig, configs: ModelConfigs) -> RunPlan:
    """Plan a run for any machine, without its tokenizers, its packages or its devices."""
    objective = make_objective(config)
    name = configs.pin(config.policy.model_name, "policy.model_name")
    policy = Recipe(
        name,
        head=head_of(config),
        lora=config.policy.lora if config.algorithm == "eval" else settled_lora(config.policy.lora, "policy"),
        overrides=config.policy.hf_config_overrides,
        form=choose_form(config, load_model_config(name)),
        lora_reaches_experts=lora_reaches_experts(),
    )
    length = max_seq_len(config, policy.config().get_text_config())
    shapes = place_on_any_machine(config, configs.with_gpus)

    engine = None
    if config.generates:
        check_length_limits(config, length)
        engine = choose_engine(config, policy, length, shapes)
        check_replicas(engine, engine_shape(shapes).world_size)
        policy = engine.recipe

    recipes = recipes_for(config, policy, configs.pin, with_reference=holds_a_reference(config, objective))
    roles = model_specs(config, shapes, recipes, engine.backend if engine else None)
    engine = replace(engine, recipe=roles["policy"].spec.recipe) if engine else None
    plan = RunPlan(config, objective, shapes, list(roles.values()), configs.sizes_by_role(roles), engine, length)
    _check_arithmetic(plan)
    return plan


def make_objective(config: RunConfig) -> RLObjective | SupervisedObjective | None:
    """Return the loss and the estimator that a config describes. An evaluation has none."""
    options = config.training
    if isinstance(options, RLConfig):
        return RLObjective.from_config(options, config.algorithm, config.generation.max_new_tokens)
    if isinstance(options, SFTConfig | DPOConfig | KTOConfig | RMConfig):
        return SupervisedObjective.from_config(options)
    return None


def place_on_any_machine(config: RunConfig, with_gpus: bool) -> Placement:
    """Place the roles as the config asks, even if this machine does not have so many devices."""
    cluster = config.cluster
    changes: dict[str, object] = {"ray": cluster.ray.model_copy(update={"address": _ELSEWHERE})}
    if with_gpus and cluster.gpus_per_node is None and not torch.cuda.device_count():
        changes["gpus_per_node"] = cluster.workers_per_node or 1
    elif cluster.gpus_per_node is None and not cluster.ray.address:
        on_one_node = config.model_copy(update={"cluster": cluster.model_copy(update={"num_nodes": 1})})
        changes["gpus_per_node"] = policy_shape(on_one_node).gpus_per_node
    elsewhere = config.model_copy(update={"cluster": cluster.model_copy(update=changes)})
    return place(elsewhere, policy_shape(elsewhere))


def _check_arithmetic(plan: RunPlan) -> None:
    """Check that the sizes divide. A launch does so with its layouts, and once it knows the size of an update."""
    for role in plan.roles:
        check_sizes(role.spec, plan.shapes[role.home].world_size, "ppo.critic" if role.name == "critic" else "policy")
    if plan.objective:
        check_updates(plan.config, plan.update_size if plan.engine else plan.groups)
