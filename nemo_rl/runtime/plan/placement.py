"""Which roles have devices of their own. The others take turns on the policy's."""

from dataclasses import replace

import torch

from nemo_rl.algorithms.objective import RLObjective, SupervisedObjective
from nemo_rl.config.cluster import DevicesConfig
from nemo_rl.config.rl import RLConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.errors import UserError
from nemo_rl.models.generation.vllm import settings as vllm

Placement = dict[str, ClusterShape]  # the devices of the policy, and of each role that has its own


def policy_shape(config: RunConfig) -> ClusterShape:
    """Return the policy's devices, given those that the other roles ask for."""
    return ClusterShape.from_config(config.cluster, [devices for _, devices in _requested_devices(config).values()])


def place(config: RunConfig, policy: ClusterShape) -> Placement:
    """Return the devices of the policy and of every role that has its own."""
    shapes = {"policy": policy}
    for role, (key, devices) in _requested_devices(config).items():
        gpus_taken = sum(shape.gpus_per_node for shape in shapes.values())
        shapes[role] = policy.for_separate_role(devices, key, gpus_taken)
    if urls := config.generation.urls:  # a worker talks to each server
        shapes["generation"] = replace(policy, num_nodes=1, workers_per_node=len(urls), device=torch.device("cpu"))
    elif config.max_staleness and policy.device.type == "cpu":  # processes on a CPU need not take turns
        shapes.setdefault("generation", policy)
    if config.generates and engine_shape(shapes).gpus_per_node:
        _check_gpu_memory_utilization(config)
    return shapes


def engine_shape(shapes: Placement) -> ClusterShape:
    """Return the engine's devices, which are the policy's unless it has its own."""
    return shapes.get("generation", shapes["policy"])


def needs_processes(config: RunConfig, backend: str) -> bool:
    """Whether even one worker that samples with this engine cannot live in the driver's process."""
    return bool(config.max_staleness) or config.serves or backend != "builtin"


def offloads_by_default(shapes: Placement, home: str, backend: str) -> bool:
    """Whether a model leaves its GPUs between turns, unless the user or the memory planner says otherwise."""
    shares_with_the_engine = home == "policy" and "generation" not in shapes
    return shares_with_the_engine and backend != "builtin" and bool(shapes[home].gpus_per_node)


def holds_a_reference(config: RunConfig, objective: RLObjective | SupervisedObjective | None) -> bool:
    """Whether the run has a second model as its reference. With LoRA, the policy with its adapter off can serve."""
    if not (isinstance(objective, RLObjective) and objective.needs_a_reference):
        return False
    return bool(config.rl.reference.refresh or not config.policy.lora.is_on)


def _check_gpu_memory_utilization(config: RunConfig) -> None:
    backend = config.generation.backend
    limit = config.cluster.resources.gpu_memory_fraction
    if backend == "auto" and vllm.installed_version():
        backend = "vllm"
    engine = getattr(config.generation, f"{backend}_cfg", None)
    if engine and limit and (engine.gpu_memory_utilization or 0) > limit:
        raise UserError(
            f"generation.{backend}_cfg.gpu_memory_utilization ({engine.gpu_memory_utilization}) cannot exceed "
            f"cluster.resources.gpu_memory_fraction ({limit})"
        )


def _requested_devices(config: RunConfig) -> dict[str, tuple[str, DevicesConfig]]:
    """Return the config key and the `cluster` section of each role that asks for devices of its own."""
    if not config.generates:
        return {}
    algorithm = config.algorithm
    roles = {"generation": ("generation.cluster", config.generation.cluster)}
    if isinstance(config.training, RLConfig) and config.rl.reference.cluster.is_set:
        # Devices are also placed before there is a plan, so this one case builds its own objective.
        objective = RLObjective.from_config(config.rl, algorithm, config.generation.max_new_tokens)
        if holds_a_reference(config, objective):
            roles["reference"] = f"{algorithm}.reference.cluster", config.rl.reference.cluster
    if algorithm == "ppo":
        roles["critic"] = "ppo.critic.cluster", config.ppo.critic.cluster
    if algorithm == "distill":
        roles["teacher"] = "distill.teacher.cluster", config.distill.teacher.cluster
    if config.env.reward_model:
        roles["reward"] = f"{algorithm}.env.cluster", config.env.cluster
    return {role: (key, devices) for role, (key, devices) in roles.items() if devices.is_set}
