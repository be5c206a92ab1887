"""The rules that divide NeMo RL's `cluster` among the trainer and the engines."""

import math

from nemo_rl.compat.nemo.teachers import teachers_nodes
from nemo_rl.compat.recipe import View
from nemo_rl.compat.rules import Values

_SIZES_OF_A_REPLICA = ("tensor_model_parallel_size", "context_parallel_size", "pipeline_model_parallel_size")


def replicas(count: int, view: View) -> int | None:
    """Translate the number of copies of the weights into the number of ranks that shard each."""
    if count == 1:
        return None
    workers = math.prod(_trainers_share(view).values())
    return workers // (view[".dtensor_cfg.tensor_parallel_size"] or 1) // count


def own_devices(are_shared: bool, view: View) -> Values:
    """Give the engines GPUs of their own. NeMo RL's `cluster` includes them, and ours is what the trainer keeps."""
    if are_shared:
        return {}
    return _trainers_share(view) | {f"generation.{key}": count for key, count in _engines_share(view).items()}


def _engines_share(view: View) -> dict[str, int]:
    own = "policy.generation.colocated.resources"
    return {
        "cluster.num_nodes": view[f"{own}.num_nodes"] or 1,
        "cluster.gpus_per_node": view[f"{own}.gpus_per_node"] or view["cluster.gpus_per_node"] or 1,
    }


def _trainers_share(view: View) -> dict[str, int]:
    """Return what the engines and the teachers leave of the cluster: some GPUs of one node, or some nodes."""
    nodes = (view["cluster.num_nodes"] or 1) - teachers_nodes(view)
    gpus = view["cluster.gpus_per_node"] or 1
    if view["policy.generation.colocated.enabled"] is False:
        engines = _engines_share(view)
        if nodes == 1:
            gpus -= engines["cluster.gpus_per_node"]
        else:
            nodes = _without_judges(nodes - engines["cluster.num_nodes"], gpus, view)
    return {"cluster.num_nodes": nodes, "cluster.gpus_per_node": gpus}


def _without_judges(nodes: int, gpus_per_node: int, view: View) -> int:
    """Return the trainer's nodes without those of NeMo Gym's judges, if the recipe has counted them in.

    Its launch script would take them off. That shows when the nodes hold no whole number of Megatron's replicas.
    """
    judges = view["env.nemo_gym.num_gpu_nodes"]
    if not (judges and view["policy.megatron_cfg.enabled"]):
        return nodes
    replica = math.prod(view[f"policy.megatron_cfg.{name}"] or 1 for name in _SIZES_OF_A_REPLICA)
    if nodes * gpus_per_node % replica == 0:
        return nodes
    fitting = (count for count in range(max(1, nodes - judges), nodes) if count * gpus_per_node % replica == 0)
    return next(fitting, nodes)
