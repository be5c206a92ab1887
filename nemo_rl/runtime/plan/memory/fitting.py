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

_MOST_NODES = 128
_GPUS_PER_NODE = 8

Overrides = dict[str, Any]
Remedies = Callable[[RunPlan], Iterator[Overrides]]


def shortages(plan: RunPlan) -> list[tuple[Phase, float]]:
    """Return each phase that does not fit, with the bytes that are available to it."""
    found = [(phase, room(plan, phase.home)) for phase in phases(plan)]
    if plan.engine and (engine := EngineMemory(plan)).has_a_share:
        name = f"{plan.engine.backend}, within its gpu_memory_utilization,"
        found.append((Phase(plan.engine_home, name, {"all": engine.least}), engine.share))
    return [(phase, available) for phase, available in found if available is not None and phase.total > available]


def propose(plan_with: Callable[[Overrides], RunPlan], remedies: Remedies) -> Overrides | None:
    """Return overrides with which the run fits, or None if the remedies are not enough.

    It takes the mildest remedy that helps until the run fits, and then drops those that later ones made needless.
    """
    original = plan_with({})

    def missing_bytes(overrides: Overrides) -> float:
        with suppress(UserError):  # a layout that the model rules out
            plan = plan_with(overrides)
            if plan.update_size == original.update_size or original.config.algorithm == "eval":
                return sum(phase.total - available for phase, available in shortages(plan))
        return float("inf")

    chosen = _same_updates(original)
    missing = missing_bytes({})
    while missing:
        for remedy in remedies(plan_with(chosen)):
            still_missing = missing_bytes(chosen | remedy)
            if still_missing < 0.99 * missing:
                chosen = chosen | remedy
                missing = still_missing
                break
        else:
            return None

    for key in reversed(list(chosen)):
        without_it = {other: value for other, value in chosen.items() if other != key}
        if not missing_bytes(without_it):
            chosen = without_it
    return chosen


def _same_updates(plan: RunPlan) -> Overrides:
    """Return the override that fixes an update's size, if it would otherwise follow the micro-batches and replicas."""
    if not getattr(plan.config.training, "gradient_accumulation_steps", None):
        return {}
    size = plan.update_size if plan.engine else plan.groups
    return {f"{plan.config.algorithm}.global_batch_size": size}


def on_the_same_devices(plan: RunPlan) -> Iterator[Overrides]:
    """Yield the remedies that need no more devices, the mildest first. None of them changes what is learned."""
    config = plan.config
    trained = [role for role in plan.roles if role.spec.optimizer]
    for role in trained:
        if role.budget.unit == "samples":
            key = "ppo.critic" if role.name == "critic" else config.algorithm
            yield {f"{key}.micro_batch_size": max(1, attrgetter(key)(config).micro_batch_size // 2)}
        else:
            yield {f"{_section(role)}.max_tokens_per_micro_batch": max(512, role.budget.limit // 2)}
    yield from _for_the_engines(plan)
    for option in ("gradient_checkpointing", "offload.parameters", "offload.optimizer", "offload.activations"):
        for role in trained:
            yield {f"{_section(role)}.{option}": "true"}
    for frozen in ("reference", "reward_model", "teacher"):
        yield {f"policy.offload.{frozen}": "true"}
    for role in trained:
        layout = role.spec.layout
        for name, size in zip(layout.size_keys, layout.sizes, strict=False):
            yield {f"{_section(role)}.{layout.backend}_cfg.{name}": 2 * size}


def with_more_gpus(plan: RunPlan) -> Iterator[Overrides]:
    """Yield the remedies on the same devices, and then those that add GPUs or nodes."""
    yield from on_the_same_devices(plan)
    shape = plan.shapes["policy"]
    if shape.gpus_per_node and shape.gpus_per_node < _GPUS_PER_NODE:
        yield {"cluster.gpus_per_node": min(_GPUS_PER_NODE, 2 * shape.gpus_per_node)}
        yield {"cluster.gpus_per_node": _GPUS_PER_NODE}
    elif shape.gpus_per_node and shape.num_nodes < _MOST_NODES:
        yield {"cluster.num_nodes": 2 * shape.num_nodes}


def with_lora(plan: RunPlan) -> Iterator[Overrides]:
    """Yield an adapter for each model that is trained in full, and then the remedies on the same devices."""
    for role in plan.roles:
        if role.spec.optimizer and not role.spec.recipe.lora.rank:
            yield {f"{_section(role)}.lora.rank": 16}
    yield from on_the_same_devices(plan)


def with_qlora(plan: RunPlan) -> Iterator[Overrides]:
    """Yield a 4-bit base for each trained model, and then the remedies on the same devices."""
    for role in plan.roles:
        recipe = role.spec.recipe
        if role.spec.optimizer and not recipe.quantizes:
            rank = {} if recipe.lora.rank else {f"{_section(role)}.lora.rank": 16}
            yield rank | {f"{_section(role)}.lora.load_in_4bit": "true"}
    yield from on_the_same_devices(plan)
    if plan.engine and plan.roles[0].spec.recipe.quantizes:  # the other engines hold the base in 16 bits
        yield {"generation.backend": "builtin"}


def with_lean_optimizer(plan: RunPlan) -> Iterator[Overrides]:
    """Yield the remedies on the same devices, and only then 8-bit moments for each model that is trained by AdamW."""
    yield from on_the_same_devices(plan)
    for role in plan.roles:
        if role.spec.optimizer and role.spec.optimizer.name == "adamw":
            section = "ppo.critic" if role.name == "critic" else plan.config.algorithm
            yield {f"{section}.optimizer": "adamw_8bit"}


def _for_the_engines(plan: RunPlan) -> Iterator[Overrides]:
    if not (engine := plan.engine):
        return
    yield {"generation.offload": "true"}
    if engine.backend == "builtin":
        assert engine.options.max_num_seqs
        rows = min(engine.options.max_num_seqs, max(load.sequences for load in plan.loads))
        yield {"generation.max_num_seqs": max(1, rows // 2)}
        return
    key = f"generation.{engine.backend}_cfg"
    options = getattr(engine.options, f"{engine.backend}_cfg")
    for share in (options.gpu_memory_utilization + 0.1, options.gpu_memory_utilization - 0.1):
        yield {f"{key}.gpu_memory_utilization": round(min(0.9, max(0.1, share)), 2)}
    for name in ("tensor_parallel_size", "pipeline_parallel_size"):
        yield {f"{key}.{name}": 2 * getattr(options, name)}


def _section(role: Role) -> str:
    return "ppo.critic" if role.name == "critic" else "policy"
