"""The options that trade memory for speed, which of them the user has left null, and giving those a value."""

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
    """The keys that set how a role is held. A frozen model has only the first two."""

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
    return f"generation.{engine.backend}_cfg.gpu_memory_utilization"


def open_options(plan: RunPlan) -> Values:
    """Return the null options that have an effect on this run's GPUs, each with its value for a GPU of unknown size."""
    found = dict(_of_the_engine(plan))
    for role in plan.roles:
        if plan.shapes[role.home].gpus_per_node:
            found.update(_of_a_role(plan, role))
    return {key: value for key, value in sorted(found.items()) if attrgetter(key)(plan.config) is None}


def with_values(plan: RunPlan, values: Values) -> RunPlan:
    """Return the outline with these values in its roles and its engine. Its config stays the user's."""
    roles = [_role_with(role, values) if plan.shapes[role.home].gpus_per_node else role for role in plan.roles]
    engine = _engine_with(plan.engine, values) if plan.engine else None
    return replace(plan, roles=roles, engine=engine, chosen=plan.chosen | values)


def _of_the_engine(plan: RunPlan) -> Iterator[tuple[str, Any]]:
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


def _of_a_role(plan: RunPlan, role: Role) -> Iterator[tuple[str, Any]]:
    keys, layout = RoleKeys.of(role), role.spec.layout
    is_on_the_cpu = isinstance(layout, DTensorConfig) and layout.cpu_offload
    neighbours = [other for other in plan.roles if other.home == role.home and other is not role]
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
    keys, spec = RoleKeys.of(role), role.spec
    offload = {"parameters": keys.parameters, "optimizer": keys.optimizer, "activations": keys.activations}
    spec = replace(
        spec,
        offload=spec.offload.model_copy(update={name: values[key] for name, key in offload.items() if key in values}),
        gradient_checkpointing=values.get(keys.checkpointing, spec.gradient_checkpointing),
    )
    if role.budget.unit == "tokens" and keys.micro_batch in values:
        return replace(role, spec=spec, budget=Budget(values[keys.micro_batch]))
    return replace(role, spec=spec)


def _engine_with(engine: EngineSpec, values: Values) -> EngineSpec:
    keys = (MAX_NUM_SEQS, ENGINE_OFFLOAD, BUCKET)
    changes = {key.removeprefix("generation."): values[key] for key in keys if key in values}
    if share := values.get(share_key(engine)):
        section = f"{engine.backend}_cfg"
        changes[section] = getattr(engine.options, section).model_copy(update={"gpu_memory_utilization": share})
    return replace(engine, options=engine.options.model_copy(update=changes))
