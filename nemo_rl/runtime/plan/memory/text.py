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
    """Yield the lines that describe a plan: its devices, a step, the planner's choices and each phase's memory."""
    yield from ["Devices", *_devices(plan), "", "A step", *_step(plan), ""]
    if plan.chosen:
        yield from [*describe_choices(plan), ""]
    yield f"Memory of the fullest device, in GiB, with samples of {plan.sample_length:,} tokens"
    all_phases = phases(plan)
    width = max(len(phase.name) for phase in all_phases)
    for phase in all_phases:
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in phase.parts.items() if size >= 0.05 * GIB)
        yield f"  {phase.name:<{width}} {phase.total / GIB:7.1f}   {parts}"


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
    """Yield lines that say whether the run fits, and if not, which overrides would make it fit.

    `plan_with` returns the run's plan with some more overrides.
    """
    plan = plan_with({})
    available = room(plan, "policy")
    if available is None:
        yield "To see whether it fits, name the GPU with --gpu."
        return
    shortages = fitting.shortages(plan)
    if not shortages:
        yield f"It fits the {available / GIB:.1f} GiB that a device has to give."
        return
    for phase, limit in shortages:
        yield f"It does not fit: {phase.name} takes {phase.total / GIB:.1f} GiB of {limit / GIB:.1f}."
    if same_devices := fitting.propose(plan_with, fitting.on_the_same_devices):
        yield from _proposal("With these it fits, and learns the same:", same_devices)
        return
    more_gpus = fitting.propose(plan_with, fitting.with_more_gpus)
    lora = fitting.propose(plan_with, fitting.with_lora)
    yield from _proposal("With more GPUs it fits, and learns the same:", more_gpus)
    yield from _proposal("With LoRA it fits these devices:", lora)
    lean = fitting.propose(plan_with, fitting.with_lean_optimizer)
    yield from _proposal("With the optimizer's moments in 8 bits it fits these devices:", lean)
    qlora = None if lora else fitting.propose(plan_with, fitting.with_qlora)
    yield from _proposal("With QLoRA it fits these devices:", qlora)
    if not (more_gpus or lora or lean or qlora):
        yield "No overrides were found that fit. Lower policy.max_seq_len, or take a smaller model or larger devices."


def _proposal(title: str, overrides: fitting.Overrides | None) -> list[str]:
    return [title, "  " + " ".join(f"{key}={value}" for key, value in overrides.items())] if overrides else []


def _devices(plan: RunPlan) -> Iterator[str]:
    for home, shape in plan.shapes.items():
        lines = [_role(plan, role) for role in plan.roles if role.home == home]
        engine = plan.engine
        if engine and home == plan.engine_home:
            noun = "server" if engine.options.urls else "replica"
            replicas = _count(shape.world_size // engine.workers_per_replica, noun)
            lines.append(f"engine: {engine.backend}, {replicas} of {_count(engine.workers_per_replica, 'worker')}")
        heading = _count(shape.workers_per_node, "GPU" if shape.gpus_per_node else "CPU worker")
        if shape.num_nodes > 1:
            heading += f" on each of {shape.num_nodes} nodes"
        if len(lines) > 1:
            heading += ", in turns"
        yield f"  {heading}"
        for line in lines:
            yield f"    {line}"


def _role(plan: RunPlan, role: Role) -> str:
    if role.is_the_policy:
        return f"{role.name}: the policy with its adapter off"
    model = plan.sizes_by_role[role.name]
    layout = role.spec.layout
    if not role.spec.optimizer:
        training = "frozen"
    elif model.adapter:
        training = f"LoRA of {_weights(model.adapter)}"
    else:
        training = "trained"
    facts = [f"{_weights(model.weights)} weights", training, layout.backend, _count(plan.replicas(role), "replica")]
    if model.four_bit:
        facts.insert(1, f"{_weights(model.four_bit)} of them in 4 bits")
    facts += [f"{name} {size}" for name, size in layout.sizes._asdict().items() if size > 1]
    if role.spec.offload.parameters:
        facts.append("offloaded between its turns")
    return f"{role.name}: {', '.join(facts)}"


def _step(plan: RunPlan) -> Iterator[str]:
    options = plan.config.training
    policy = plan.roles[0]
    samples = plan.groups * plan.group_size
    replicas = plan.replicas(policy)
    if isinstance(options, RLConfig):
        updates = _count(samples // plan.update_size, "update")
        again = f", {options.num_epochs_per_step} times over" if options.num_epochs_per_step > 1 else ""
        yield f"  {_count(plan.groups, 'prompt')} x {_count(plan.group_size, 'response')} = {samples:,} samples"
        yield f"  {updates} of {plan.update_size:,} samples{again}"
    elif plan.engine:
        yield f"  {_count(plan.group_size, 'response')} to each prompt, and no update"
        return
    else:
        unit = "pair" if plan.config.algorithm in ("dpo", "rm") else "row"
        yield f"  1 update of {_count(plan.groups, 'pack' if plan.config.counts_packs else unit)}"
    per_replica = math.ceil(plan.update_size / replicas)
    tokens = plan.micro_batch_tokens(policy)
    micro_batches = math.ceil(per_replica / (tokens // plan.sample_length))
    noun = "micro-batches" if micro_batches > 1 else "micro-batch"
    yield (
        f"  {_count(per_replica, 'sample')} of an update for each of {_count(replicas, 'replica')}, in at most "
        f"{micro_batches:,} {noun} of {tokens:,} tokens"
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def _weights(count: int) -> str:
    return f"{count / 1e9:.3g}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
