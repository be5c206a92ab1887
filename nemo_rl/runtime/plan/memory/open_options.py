"""The options that trade memory for speed. One that the user has left null is "open", and the planner chooses it."""

from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

from nemo_rl.config.parallel import CHANGES_THE_RESULT, DTensorConfig, MegatronConfig
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.runtime.plan.model_specs import Role
from nemo_rl.runtime.plan.run_plan import RunPlan

Values = dict[str, Any]  # by dotted key

MAX_NUM_SEQS = "generation.max_num_seqs"
ENGINE_OFFLOAD = "generation.offload"
BUCKET = "generation.sync_bucket_mib"


class RoleKeys(NamedTuple):
    """The config keys that decide a role's memory. A frozen model has only the first two."""

    parameters: str
    micro_batch: str
    optimizer: str = ""
    activations: str = ""
    checkpointing: str = ""

    @classmethod
    def of(cls, role: Role) -> "RoleKeys":
        section = "ppo.critic" if role.name == "critic" else "policy"
        names = {"reference": "reference", "teacher": "teacher", "reward": "reward_model"}
        parameters = f"{section}.offload.{names.get(role.name, 'parameters')}"
        micro_batch = f"{section}.max_tokens_per_micro_batch"
        if not role.spec.optimizer:
            return cls(parameters, micro_batch)
        return cls(
            parameters,
            micro_batch,
            optimizer=f"{section}.offload.optimizer",
            activations=f"{section}.offload.activations",
            checkpointing=f"{section}.gradient_checkpointing",
        )


def share_key(engine: EngineSpec) -> str:
    """Return the key of the engine's `gpu_memory_utilization`, which the planner calls its share."""
    return f"generation.{engine.backend}_cfg.gpu_memory_utilization"


def open_options(plan: RunPlan) -> Values:
    """Return the null options that have an effect on this run's GPUs, each with its value for a GPU of unknown size."""
    found = dict(_engine_defaults(plan))
    for role in plan.roles:
        if plan.shapes[role.home].gpus_per_node and not role.is_the_policy:
            found.update(_role_defaults(plan, role))
    return {key: value for key, value in sorted(found.items()) if attrgetter(key)(plan.config) is None}


def with_values(plan: RunPlan, values: Values) -> RunPlan:
    """Return the plan with these values in its roles and its engine. Its config stays the user's."""
    roles = [_role_with(role, values) if plan.shapes[role.home].gpus_per_node else role for role in plan.roles]
    engine = _engine_with(plan.engine, values) if plan.engine else None
    return replace(plan, roles=roles, engine=engine, chosen=plan.chosen | values)


def _engine_defaults(plan: RunPlan) -> Iterator[tuple[str, Any]]:
    """Yield the engine's options that have an effect in this run, each with its usual value."""
    engine = plan.engine
    if not engine or not plan.shapes[plan.engine_home].gpus_per_node:
        return
    yield MAX_NUM_SEQS, engine.options.max_num_seqs
    yield BUCKET, int(engine.options.sync_bucket_mib or 0)
    if plan.engine_home == "policy":
        yield ENGINE_OFFLOAD, engine.options.offload
    if engine.backend != "builtin":
        share = getattr(engine.options, f"{engine.backend}_cfg").gpu_memory_utilization
        yield share_key(engine), min(share, plan.config.cluster.resources.gpu_memory_fraction or 1)


def _role_defaults(plan: RunPlan, role: Role) -> Iterator[tuple[str, Any]]:
    """Yield a role's options that have an effect in this run, each with its usual value."""
    keys = RoleKeys.of(role)
    layout = role.spec.layout
    is_on_the_cpu = isinstance(layout, DTensorConfig) and layout.cpu_offload
    loaded = [other for other in plan.roles if not other.is_the_policy]
    neighbours = [other for other in loaded if other.home == role.home and other is not role]
    takes_turns = bool(neighbours) or bool(plan.engine and plan.engine_home == role.home)
    if takes_turns and not is_on_the_cpu:
        yield keys.parameters, role.spec.offload.parameters
    if not role.spec.optimizer:
        return
    yield keys.activations, False
    if not is_on_the_cpu:
        yield keys.optimizer, False
    megatron = layout.transformer_config_kwargs if isinstance(layout, MegatronConfig) else {}
    if not any("recompute" in name for name in megatron):
        yield keys.checkpointing, False
    # With dropout or a router's loss, other micro-batches would give another gradient.
    has_dropout = role.spec.recipe.lora.rank and role.spec.recipe.lora.dropout
    if role.budget.unit == "tokens" and not has_dropout and not any(map(megatron.get, CHANGES_THE_RESULT)):
        yield keys.micro_batch, role.budget.limit


def _role_with(role: Role, values: Values) -> Role:
    keys = RoleKeys.of(role)
    spec = role.spec
    offload = {"parameters": keys.parameters, "optimizer": keys.optimizer, "activations": keys.activations}
    spec = replace(
        spec,
        offload=spec.offload.model_copy(update={name: values[key] for name, key in offload.items() if key in values}),
        gradient_checkpointing=values.get(keys.checkpointing, spec.gradient_checkpointing),
    )
    if role.budget.unit == "tokens" and keys.micro_batch in values:
        return replace(role, spec=spec, budget=Budget(values[keys.micro_batch], overhead=role.budget.overhead))
    return replace(role, spec=spec)


def _engine_with(engine: EngineSpec, values: Values) -> EngineSpec:
    keys = (MAX_NUM_SEQS, ENGINE_OFFLOAD, BUCKET)
    changes = {key.removeprefix("generation."): values[key] for key in keys if key in values}
    if share := values.get(share_key(engine)):
        section = f"{engine.backend}_cfg"
        changes[section] = getattr(engine.options, section).model_copy(update={"gpu_memory_utilization": share})
    return replace(engine, options=engine.options.model_copy(update=changes))
