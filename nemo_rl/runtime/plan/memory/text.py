"""A plan as `nemo-rl plan` prints it."""

import json
import math
from collections.abc import Callable, Iterator

from nemo_rl.config.cluster import GIB
from nemo_rl.config.rl import RLConfig
from nemo_rl.runtime.plan.memory import fitting
from nemo_rl.runtime.plan.memory.memory import phases, room
from nemo_rl.runtime.plan.model_specs import Role
from nemo_rl.runtime.plan.run_plan import RunPlan


def describe(plan: RunPlan) -> Iterator[str]:
    yield from ["Devices", *_devices(plan), "", "A step", *_step(plan), ""]
    if plan.chosen:
        yield from [*describe_choices(plan), ""]
    yield f"Memory of the fullest device, in GiB, with samples of {plan.sample_length:,} tokens"
    found = phases(plan)
    for phase in found:
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in phase.parts.items() if size >= 0.05 * GIB)
        yield f"  {phase.name:<{max(len(each.name) for each in found)}} {phase.total / GIB:7.1f}   {parts}"


def describe_choices(plan: RunPlan) -> list[str]:
    """Return the planner's values as overrides, under a heading."""
    if not plan.chosen:
        return []
    sizes = [f"{gpu.total / GIB:.0f} GiB with {gpu.free / GIB:.0f} free" for gpu in plan.gpus.values()]
    gpus = " and of ".join(dict.fromkeys(sizes)) or "unknown size"
    return [
        f"The memory planner chose, for GPUs of {gpus}:",
        *(f"  {key}={json.dumps(value)}" for key, value in plan.chosen.items()),
    ]


def judge(plan_with: Callable[[fitting.Overrides], RunPlan]) -> Iterator[str]:
    plan = plan_with({})
    if (has := room(plan, "policy")) is None:
        yield "To see whether it fits, name the GPU with --gpu."
        return
    if not (short := fitting.shortages(plan)):
        yield f"It fits the {has / GIB:.1f} GiB that a device has to give."
        return
    yield from (
        f"It does not fit: {phase.name} takes {phase.total / GIB:.1f} GiB of {own / GIB:.1f}." for phase, own in short
    )
    if same := fitting.propose(plan_with, fitting.on_the_same_devices):
        yield from _proposal("With these it fits, and learns the same:", same)
        return
    more, lora = (fitting.propose(plan_with, each) for each in (fitting.with_more_gpus, fitting.with_lora))
    yield from _proposal("With more GPUs it fits, and learns the same:", more)
    yield from _proposal("With LoRA it fits these devices:", lora)
    if not (more or lora):
        yield "No overrides were found that fit. Lower policy.max_seq_len, or take a smaller model or larger devices."


def _proposal(title: str, overrides: fitting.Overrides | None) -> list[str]:
    return [title, "  " + " ".join(f"{key}={value}" for key, value in overrides.items())] if overrides else []


def _devices(plan: RunPlan) -> Iterator[str]:
    for home, shape in plan.shapes.items():
        kind = "GPU" if shape.gpus_per_node else "CPU worker"
        nodes = f" on each of {shape.num_nodes} nodes" * (shape.num_nodes > 1)
        lines = [_role(plan, role) for role in plan.roles if role.home == home]
        if (engine := plan.engine) and home == plan.engine_home:
            replicas = _count(
                shape.world_size // engine.workers_per_replica, "server" if engine.options.urls else "replica"
            )
            lines.append(f"engine: {engine.backend}, {replicas} of {_count(engine.workers_per_replica, 'worker')}")
        yield f"  {_count(shape.workers_per_node, kind)}{nodes}{', in turns' * (len(lines) > 1)}"
        yield from (f"    {line}" for line in lines)


def _role(plan: RunPlan, role: Role) -> str:
    model, layout = plan.sizes_by_role[role.name], role.spec.layout
    trained = f"LoRA of {_weights(model.adapter)}" if model.adapter else "trained"
    facts = [f"{_weights(model.weights)} weights", trained if role.spec.optimizer else "frozen", layout.backend]
    facts += [
        _count(plan.replicas(role), "replica"),
        *(f"{n} {s}" for n, s in layout.sizes._asdict().items() if s > 1),
    ]
    return f"{role.name}: {', '.join(facts + ['offloaded between its turns'] * bool(role.spec.offload.parameters))}"


def _step(plan: RunPlan) -> Iterator[str]:
    options, policy = plan.config.training, plan.roles[0]
    samples, replicas = plan.groups * plan.group_size, plan.replicas(policy)
    if isinstance(options, RLConfig):
        updates = _count(samples // plan.update_size, "update")
        again = f", {options.num_epochs_per_step} times over" * (options.num_epochs_per_step > 1)
        yield f"  {_count(plan.groups, 'prompt')} x {_count(plan.group_size, 'response')} = {samples:,} samples"
        yield f"  {updates} of {plan.update_size:,} samples{again}"
    elif plan.engine:
        yield f"  {_count(plan.group_size, 'response')} to each prompt, and no update"
        return
    else:
        yield f"  1 update of {_count(plan.groups, 'row' if plan.group_size == 1 else 'pair')}"
    share, tokens = math.ceil(plan.update_size / replicas), plan.micro_batch_tokens(policy)
    micro_batches = math.ceil(share / (tokens // plan.sample_length))
    yield (
        f"  {_count(share, 'sample')} of an update for each of {_count(replicas, 'replica')}, in at most "
        f"{micro_batches:,} micro-batch{'es' * (micro_batches > 1)} of {tokens:,} tokens"
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _weights(count: int) -> str:
    return f"{count / 1e9:.3g}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
