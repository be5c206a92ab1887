"""Checking the parallel sizes of vLLM and SGLang replicas against the model and the cluster."""

from nemo_rl.config.generation import GenerationConfig
from nemo_rl.errors import UserError
from nemo_rl.models.generation.interface import EngineSpec

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def check_replicas(spec: EngineSpec, workers: int) -> None:
    """Raise a `UserError` if the model, or this number of workers, cannot be split into the replicas asked for."""
    if spec.workers_per_replica == 1:
        return
    options = getattr(spec.options, f"{spec.backend}_cfg")
    section = f"generation.{spec.backend}_cfg"
    model = spec.recipe.config().get_text_config()
    size = options.tensor_parallel_size
    heads = getattr(model, "num_attention_heads", size)
    key_heads = getattr(model, "num_key_value_heads", None) or heads
    if heads % size or (key_heads % size and size % key_heads):
        raise UserError(
            f"{section}.tensor_parallel_size: {size} workers cannot share {heads} query and {key_heads} key heads. "
            "The size must divide the query heads, and be a divisor or a multiple of the key heads."
        )
    if options.pipeline_parallel_size > model.num_hidden_layers:
        raise UserError(f"{section}.pipeline_parallel_size: the model has only {model.num_hidden_layers} layers")
    experts = next(filter(None, (getattr(model, name, None) for name in _EXPERT_COUNTS)), None)
    if (experts or 1) % options.expert_parallel_size:
        raise UserError(
            f"{section}.expert_parallel_size: it must divide the model's number of experts, "
            f"and the model has {experts or 'none'}"
        )
    check_replica_workers(spec.options, spec.backend, workers)


def check_replica_workers(options: GenerationConfig, backend: str, workers: int) -> None:
    """Raise a `UserError` if the workers do not make whole replicas of `vllm` or `sglang`."""
    per_replica = getattr(options, f"{backend}_cfg").workers_per_replica
    if workers % per_replica:
        key = "generation.cluster" if options.cluster.is_set else "cluster"
        raise UserError(
            f"generation.{backend}_cfg: a replica takes {per_replica} workers (tensor_parallel_size x "
            f"pipeline_parallel_size), which does not divide the {workers} of {key}"
        )
