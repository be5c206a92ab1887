"""Whether a model can be split as the replicas of vLLM or SGLang are asked to."""

from nemo_rl.errors import UserError
from nemo_rl.models.generation.interface import EngineSpec

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def check_replicas(spec: EngineSpec, workers: int) -> None:
    if spec.workers_per_replica == 1:
        return
    options, section = getattr(spec.options, f"{spec.backend}_cfg"), f"generation.{spec.backend}_cfg"
    model, size = spec.recipe.config().get_text_config(), options.tensor_parallel_size
    heads = getattr(model, "num_attention_heads", size)
    key_heads = getattr(model, "num_key_value_heads", None) or heads
    if heads % size or (key_heads % size and size % key_heads):
        raise UserError(
            f"{section}.tensor_parallel_size: {size} workers cannot share {heads} query and {key_heads} key heads"
        )
    if options.pipeline_parallel_size > model.num_hidden_layers:
        raise UserError(f"{section}.pipeline_parallel_size: the model has only {model.num_hidden_layers} layers")
    experts = next(filter(None, (getattr(model, name, None) for name in _EXPERT_COUNTS)), None)
    if (experts or 1) % options.expert_parallel_size:
        raise UserError(
            f"{section}.expert_parallel_size: it must divide the model's experts, and it has {experts or 'none'}"
        )
    if workers % spec.workers_per_replica:
        key = "generation.cluster" if spec.options.cluster.is_set else "cluster"
        raise UserError(
            f"{section}: a replica takes {spec.workers_per_replica} workers (tensor_parallel_size x "
            f"pipeline_parallel_size), which does not divide the {workers} of {key}"
        )
