"""Whether a run fits its devices, and if not, the overrides with which it does."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.runtime.plan.memory.engine_memory import EngineMemory
from nemo_rl.runtime.plan.memory.memory import Phase, phases, room
from nemo_rl.runtime.plan.model_specs import Role
from nemo_rl.runtime.plan.run_plan import RunPlan

_MOST_NODES, _GPUS_PER_NODE = 128, 8

Overrides = dict[str, Any]
Remedies = Callable[[RunPlan], Iterator[Overrides]]


def shortages(plan: RunPlan) -> list[tuple[Phase, float]]:
    """Each phase that does not fit, and the bytes that it has."""
    found = [(phase, room(plan, phase.home)) for phase in phases(plan)]
    if plan.engine and (engine := EngineMemory(plan)).has_a_share:
        name = f"{plan.engine.backend}, within its gpu_memory_utilization,"
        found.append((Phase(plan.engine_home, name, {"all": engine.least}), engine.share))
    return [(phase, has) for phase, has in found if has is not None and phase.total > has]


def propose(plan_with: Callable[[Overrides], RunPlan], remedies: Remedies) -> Overrides | None:
    """Take the mildest remedy that helps until all fits, and then drop those that later ones have made needless."""

    first = plan_with({})

    def lacking(overrides: Overrides) -> float:
        with suppress(UserError):  # a layout that the model rules out
            if (plan := plan_with(overrides)).update_size == first.update_size or first.config.algorithm == "eval":
                return sum(phase.total - has for phase, has in shortages(plan))
        return float("inf")

    chosen, lacks = _same_updates(first), lacking({})
    while lacks:
        tries = ((more, lacking(chosen | more)) for more in remedies(plan_with(chosen)))
        if not (found := next(((more, left) for more, left in tries if left < 0.99 * lacks), None)):
            return None
        chosen, lacks = chosen | found[0], found[1]
    for key in reversed(list(chosen)):
        if not lacking(fewer := {other: value for other, value in chosen.items() if other != key}):
            chosen = fewer
    return chosen


def _same_updates(plan: RunPlan) -> Overrides:
    """With `gradient_accumulation_steps`, an update's size would follow the micro-batches and the replicas."""
    if not getattr(plan.config.training, "gradient_accumulation_steps", None):
        return {}
    size = plan.update_size if plan.engine else plan.groups
    return {f"{plan.config.algorithm}.global_batch_size": size}


def on_the_same_devices(plan: RunPlan) -> Iterator[Overrides]:
    """None of them changes what is learned."""
    config, trained = plan.config, [role for role in plan.roles if role.spec.optimizer]
    for role in trained:
        if role.budget.unit == "samples":
            key = "ppo.critic" if role.name == "critic" else config.algorithm
            yield {f"{key}.micro_batch_size": max(1, attrgetter(key)(config).micro_batch_size // 2)}
        else:
            yield {f"{_section(role)}.max_tokens_per_micro_batch": max(512, role.budget.limit // 2)}
    yield from _for_the_engines(plan)
    for option in ("gradient_checkpointing", "offload.parameters", "offload.optimizer", "offload.activations"):
        yield from ({f"{_section(role)}.{option}": "true"} for role in trained)
    yield from ({f"policy.offload.{role}": "true"} for role in ("reference", "reward_model", "teacher"))
    for role in trained:
        layout, key = role.spec.layout, f"{_section(role)}.{role.spec.layout.backend}_cfg"
        yield from ({f"{key}.{name}": 2 * size} for name, size in zip(layout.size_keys, layout.sizes, strict=False))


def with_more_gpus(plan: RunPlan) -> Iterator[Overrides]:
    yield from on_the_same_devices(plan)
    if (shape := plan.shapes["policy"]).gpus_per_node and shape.gpus_per_node < _GPUS_PER_NODE:
        yield {"cluster.gpus_per_node": min(_GPUS_PER_NODE, 2 * shape.gpus_per_node)}
        yield {"cluster.gpus_per_node": _GPUS_PER_NODE}
    elif shape.gpus_per_node and shape.num_nodes < _MOST_NODES:
        yield {"cluster.num_nodes": 2 * shape.num_nodes}


def with_lora(plan: RunPlan) -> Iterator[Overrides]:
    yield from (
        {f"{_section(r)}.lora.rank": 16} for r in plan.roles if r.spec.optimizer and not r.spec.recipe.lora.rank
    )
    yield from on_the_same_devices(plan)


def _for_the_engines(plan: RunPlan) -> Iterator[Overrides]:
    if not (engine := plan.engine):
        return
    yield {"generation.offload": "true"}
    if engine.backend == "builtin":
        assert engine.options.max_num_seqs
        rows = min(engine.options.max_num_seqs, max(load.sequences for load in plan.loads))
        yield {"generation.max_num_seqs": max(1, rows // 2)}
        return
    key, own = f"generation.{engine.backend}_cfg", getattr(engine.options, f"{engine.backend}_cfg")
    for share in (own.gpu_memory_utilization + 0.1, own.gpu_memory_utilization - 0.1):
        yield {f"{key}.gpu_memory_utilization": round(min(0.9, max(0.1, share)), 2)}
    yield from (
        {f"{key}.{name}": 2 * getattr(own, name)} for name in ("tensor_parallel_size", "pipeline_parallel_size")
    )


def _section(role: Role) -> str:
    return "ppo.critic" if role.name == "critic" else "policy"
