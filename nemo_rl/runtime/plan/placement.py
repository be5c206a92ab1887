"""Which roles have devices of their own. The others take turns on the policy's."""

from dataclasses import replace

import torch

from nemo_rl.algorithms.objective import RLObjective
from nemo_rl.config.cluster import DevicesConfig
from nemo_rl.config.rl import RLConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.errors import UserError
from nemo_rl.models.generation.vllm import settings as vllm

Placement = dict[str, ClusterShape]  # of the policy, and of each role that is apart from it


def policy_shape(config: RunConfig) -> ClusterShape:
    return ClusterShape.from_config(config.cluster, [devices for _, devices in _asked_for(config).values()])


def place(config: RunConfig, policy: ClusterShape) -> Placement:
    shapes = {"policy": policy}
    for role, (key, devices) in _asked_for(config).items():
        shapes[role] = policy.beside(devices, key, sum(shape.gpus_per_node for shape in shapes.values()))
    if urls := config.generation.urls:  # a worker talks to each server
        shapes["generation"] = replace(policy, num_nodes=1, workers_per_node=len(urls), device=torch.device("cpu"))
    elif config.max_staleness and policy.device.type == "cpu":  # processes on a CPU need not take turns
        shapes.setdefault("generation", policy)
    if config.samples and shapes.get("generation", policy).gpus_per_node:
        _check_the_engines_share(config)
    return shapes


def needs_processes(config: RunConfig, backend: str) -> bool:
    """Whether even one worker that samples with this engine cannot live in the driver's process."""
    return bool(config.max_staleness) or config.serves or backend != "builtin"


def parks(shapes: Placement, home: str, backend: str) -> bool:
    """Whether a model leaves its GPUs between turns, unless the user or the memory planner says otherwise."""
    return home == "policy" and "generation" not in shapes and backend != "builtin" and bool(shapes[home].gpus_per_node)


def holds_a_reference(config: RunConfig) -> bool:
    """Whether the run has a second model as its reference. With LoRA, the policy with its adapter off can serve."""
    if not isinstance(config.training, RLConfig):
        return False
    if not RLObjective.from_config(config.rl, config.algorithm, config.generation.max_new_tokens).needs_a_reference:
        return False
    return bool(config.rl.reference.refresh or not config.policy.lora.rank)


def _check_the_engines_share(config: RunConfig) -> None:
    backend, limit = config.generation.backend, config.cluster.resources.gpu_memory_fraction
    if backend == "auto" and vllm.installed_version():
        backend = "vllm"
    engine = getattr(config.generation, f"{backend}_cfg", None)
    if engine and limit and (engine.gpu_memory_utilization or 0) > limit:
        raise UserError(
            f"generation.{backend}_cfg.gpu_memory_utilization ({engine.gpu_memory_utilization}) cannot exceed "
            f"cluster.resources.gpu_memory_fraction ({limit})"
        )


def _asked_for(config: RunConfig) -> dict[str, tuple[str, DevicesConfig]]:
    if not config.samples:
        return {}
    own, roles = config.algorithm, {"generation": ("generation.cluster", config.generation.cluster)}
    if holds_a_reference(config):
        roles["reference"] = f"{own}.reference.cluster", config.rl.reference.cluster
    if own == "ppo":
        roles["critic"] = "ppo.critic.cluster", config.ppo.critic.cluster
    if own == "distill":
        roles["teacher"] = "distill.teacher.cluster", config.distill.teacher.cluster
    if config.env.reward_model:
        roles["reward"] = f"{own}.env.cluster", config.env.cluster
    return {role: (key, devices) for role, (key, devices) in roles.items() if devices.is_set}
