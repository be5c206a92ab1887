"""Shrinking a job's parallelism: each axis above 1 becomes 2, in as few runs as this machine has room for."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import psutil

from nemo_rl.config.cluster import GIB, ClusterConfig, DevicesConfig
from nemo_rl.config.parallel import DTensorConfig, Layout, Sizes
from nemo_rl.distributed.allocation import usable_cores, usable_memory
from nemo_rl.runtime.plan.model_specs import Role
from nemo_rl.runtime.plan.run_plan import RunPlan

_PROCESSES_PER_CORE = 4
_BYTES_PER_PROCESS = 1.5 * GIB  # mostly torch, and vLLM or Megatron
_DRIVER_BYTES = 3 * GIB


class Axis(NamedTuple):
    """One kind of parallelism of one role."""

    role: str
    kind: str  # a field of `Sizes`, "data", or "hybrid" for FSDP that both shards and replicates

    def __str__(self) -> str:
        role = "engine" if self.role == "generation" else self.role
        return f"{role} {self.kind}"


@dataclass(frozen=True)
class SmallLayout:
    """The workers of one shrunken run, in which these axes of the job's plan have size 2 and all others size 1."""

    plan: RunPlan
    axes: tuple[Axis, ...] = ()

    def __str__(self) -> str:
        return ", ".join(f"{axis} 2" for axis in self.axes) or "no parallelism"

    @property
    def workers(self) -> dict[str, int]:
        """The number of workers of each role that has devices of its own."""
        workers = dict.fromkeys(self.plan.shapes, 1)
        homes = {role.name: role.home for role in self.plan.roles} | {"generation": self.plan.engine_home}
        for role, home in homes.items():
            workers[home] = max(workers[home], self._workers_needed(role))
        return workers

    @property
    def processes(self) -> int:
        """The number of worker processes. An engine that shares a device is still a process of its own."""
        workers = self.workers
        shares_devices = self.plan.engine and self.plan.engine_home == "policy"
        return sum(workers.values()) + (workers["policy"] if shares_devices else 0)

    @property
    def head_ranks(self) -> int:
        """The most workers that a model's attention heads are divided among."""
        all_sizes = [self._sizes(role) for role in ("policy", "critic", "generation")]
        return max(sizes.tensor * sizes.context for sizes in all_sizes)

    def options(self, *, on_gpus: bool) -> dict[str, Any]:
        """Return the options that give a run this layout on this machine, by their dotted keys."""
        algorithm = self.plan.config.algorithm
        sections = {
            "generation": "generation.cluster",
            "reference": f"{algorithm}.reference.cluster",
            "critic": "ppo.critic.cluster",
            "teacher": "distill.teacher.cluster",
            "reward": f"{algorithm}.env.cluster",
        }
        options: dict[str, Any] = {}
        for home, workers in self.workers.items():
            gpus = workers if on_gpus else 0
            if home == "policy":
                options["cluster"] = ClusterConfig(gpus_per_node=gpus, workers_per_node=workers)
            else:
                options[sections[home]] = DevicesConfig(gpus_per_node=gpus, workers_per_node=workers)
        for role in self.plan.roles:
            if section := _section_of_layout(self.plan, role):
                options[f"{section}.{role.spec.layout.backend}_cfg"] = self._layout(role)
        engine = self._sizes("generation")
        return options | {
            "generation.vllm_cfg.tensor_parallel_size": engine.tensor,
            "generation.vllm_cfg.pipeline_parallel_size": engine.pipeline,
            "generation.vllm_cfg.expert_parallel_size": engine.expert,
        }

    def _has(self, role: str, kind: str) -> bool:
        return Axis(role, kind) in self.axes

    def _sizes(self, role: str) -> Sizes:
        sizes = Sizes(*(2 if self._has(role, kind) else 1 for kind in Sizes._fields))
        if role == "generation" and sizes.expert > 1:  # an engine divides its experts among its tensor ranks
            return sizes._replace(tensor=2)
        return sizes

    def _workers_needed(self, role: str) -> int:
        sizes = self._sizes(role)
        replicas = 2 if self._has(role, "data") else 1
        # A trainer divides its experts, and FSDP its shards, among the replicas and the context ranks.
        if role != "generation":
            data_ranks = 4 if self._has(role, "hybrid") else sizes.expert
            replicas = max(replicas, data_ranks // sizes.context)
        return sizes.per_replica * replicas

    def _layout(self, role: Role) -> Layout:
        real = role.spec.layout
        owner = _owner_of_axes(self.plan, role)
        sizes = self._sizes(owner)
        changes: dict[str, Any] = dict(zip(real.size_keys, sizes, strict=False))
        # A critic whose layout is the default one would take the policy's, and this keeps it from being that.
        changes["data_parallel_size"] = self.workers[role.home] // sizes.per_replica
        changes["layers_per_stage"] = None
        if real.context_parallel_method == "auto" and real.sizes.context > 1:
            heads = role.spec.recipe.config().get_text_config().num_attention_heads
            do_heads_divide = heads % (real.sizes.tensor * real.sizes.context) == 0
            changes["context_parallel_method"] = "ulysses" if do_heads_divide else "ring"
        if isinstance(real, DTensorConfig):
            changes["reshard_after_forward"] = bool(real.reshard_after_forward)
            if real.fsdp_size != 1:
                changes["fsdp_size"] = 2 if self._has(owner, "hybrid") else None
        return real.model_copy(update=changes)


def _section_of_layout(plan: RunPlan, role: Role) -> str | None:
    """Return the key of the section that sets a role's layout, or None if it follows the policy's or has none."""
    if role.name == "policy" and role.spec.optimizer:
        return "policy"
    if role.name == "critic" and role.spec.layout is plan.config.ppo.critic.layout:
        return "ppo.critic"
    return None


def _owner_of_axes(plan: RunPlan, role: Role) -> str:
    """Return the role whose axes this one has. Models that share their devices and their sizes are shrunk alike."""
    policy = plan.roles[0]
    if role.home != "policy":
        return role.name
    has_own_sizes = _section_of_layout(plan, role) and role.spec.layout.sizes != policy.spec.layout.sizes
    return role.name if has_own_sizes else "policy"


def axes_of(plan: RunPlan) -> list[Axis]:
    """Return the axes along which the job has more than one worker."""
    axes = []
    for role in plan.roles:
        if _owner_of_axes(plan, role) != role.name:
            continue
        layout = role.spec.layout
        replicas = plan.replicas(role)
        sizes = layout.sizes._asdict() | {"data": replicas}
        axes += [Axis(role.name, kind) for kind, size in sizes.items() if size > 1]
        if isinstance(layout, DTensorConfig) and 1 < (layout.fsdp_size or 1) < replicas * layout.sizes.context:
            axes.append(Axis(role.name, "hybrid"))
    if plan.engine:
        sizes = {}
        if plan.engine.backend == "vllm":
            options = plan.engine.options.vllm_cfg
            sizes["tensor"] = options.tensor_parallel_size
            sizes["pipeline"] = options.pipeline_parallel_size
            sizes["expert"] = options.expert_parallel_size
        sizes["data"] = plan.shapes[plan.engine_home].world_size // plan.engine.workers_per_replica
        axes += [Axis("generation", kind) for kind, size in sizes.items() if size > 1]
    return axes


def room_for_processes() -> int:
    """Return how many worker processes this machine's cores and free memory allow."""
    memory = min(usable_memory(), psutil.virtual_memory().available) - _DRIVER_BYTES
    return min(_PROCESSES_PER_CORE * usable_cores(), int(memory // _BYTES_PER_PROCESS))


def plan_layouts(plan: RunPlan, room: int) -> tuple[list[SmallLayout], list[str]]:
    """Return the layouts to run in at most `room` processes each, and sentences on what they do not cover."""
    layouts = [SmallLayout(plan)]
    gaps = []
    for axis in axes_of(plan):
        alone = SmallLayout(plan, (axis,))
        if alone.processes > room:
            gaps.append(f"The {axis} parallelism: it takes {alone.processes} processes, and there is room for {room}.")
            continue
        for index, layout in enumerate(layouts):
            extended = replace(layout, axes=(*layout.axes, axis))
            if extended.processes <= room:
                layouts[index] = extended
                break
        else:
            layouts.append(alone)
    if len(layouts) > 1:
        apart = "; ".join(" x ".join(map(str, layout.axes)) for layout in layouts)
        gaps.append(f"These kinds of parallelism together, as there is room for only {room} processes: {apart}.")
    return layouts, gaps
