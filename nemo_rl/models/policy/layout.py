"""Checking a parallel layout against the model and the cluster, and suggesting the nearest one that works."""

import importlib.util
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from nemo_rl.config.parallel import DTensorConfig, Layout, MegatronConfig, Sizes
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.errors import UserError
from nemo_rl.extras import how_to_install
from nemo_rl.models.experts.stacked import stacked_experts
from nemo_rl.models.families import families_with, family_of
from nemo_rl.models.four_bit.layers import quantizable_layers
from nemo_rl.models.huggingface import is_vision_model, skeleton, trained_config
from nemo_rl.models.policy.dtensor.stage import can_be_staged
from nemo_rl.models.policy.dtensor.tensor_parallel import TensorParallelPlan
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.megatron import settings as megatron


def check_layout(spec: ModelSpec, shape: ClusterShape, section: str) -> None:
    """Raise a `UserError` if the layout cannot run this model on this cluster.

    `section` is where the config sets it.
    """
    layout = spec.layout
    config = trained_config(spec.recipe.config())
    key = f"{section}.{spec.layout.backend}_cfg"
    check_sizes(spec, shape.world_size, section)
    if isinstance(layout, MegatronConfig):
        megatron.check_settings(spec, config, shape.device, key)
    elif isinstance(layout, DTensorConfig):
        _check_kernels(layout, config, shape, key)


def layout_fits(spec: ModelSpec, shape: ClusterShape) -> bool:
    """Return whether a layout that has been checked for another model also fits this one's family and sizes."""
    try:
        check_sizes(spec, shape.world_size, "policy")
        if isinstance(spec.layout, DTensorConfig):
            _check_kernels(spec.layout, trained_config(spec.recipe.config()), shape, "policy")
    except UserError:
        return False
    return True


def check_sizes(spec: ModelSpec, workers: int, section: str) -> None:
    """Check the layout's sizes. Unlike `check_layout`, this needs no optional package to be installed."""
    layout = spec.layout
    recipe = spec.recipe
    config = trained_config(recipe.config())
    key = f"{section}.{layout.backend}_cfg"
    if recipe.quantizes and (reason := why_no_four_bits(spec, section)):
        raise UserError(f"{recipe.section}.lora.load_in_4bit: {reason}")
    if isinstance(layout, MegatronConfig):
        megatron.check_model(recipe, config, key)
    checker = _SizeChecker(layout, config, recipe.packs(), workers)
    problem = checker.problem(layout.sizes)
    if problem:
        advice = " ".join(f"{key}.{change}" for change in _overrides_for(layout, checker.nearest(), workers))
        raise UserError(f"{key}: {problem}. The nearest layout that works on {workers} worker(s): {advice}")
    check_division(layout, workers, key)
    layers = config.get_text_config().num_hidden_layers
    given = layout.layers_per_stage
    if given and (len(given) != layout.sizes.pipeline or sum(given) != layers):
        even = [len(stage) for stage in layout.model_copy(update={"layers_per_stage": None}).stages(layers)]
        raise UserError(f"{key}.layers_per_stage must share {layers} layers among {len(even)} stage(s), as in {even}")


def check_division(layout: Layout, workers: int, key: str) -> None:
    """Check that the layout's sizes divide the workers, which needs no model."""
    if problem := _replica_problem(layout.sizes, workers) or _expert_problem(layout.sizes, workers):
        given = [f"{name}={size}" for name, size in zip(layout.size_keys, layout.sizes, strict=True) if size > 1]
        raise UserError(f"{key}: with {', '.join(given)}, {problem}")
    replicas = workers // layout.sizes.per_replica
    if layout.data_parallel_size not in (None, replicas):
        raise UserError(
            f"{key}.data_parallel_size is {layout.data_parallel_size}, but the cluster has {workers} workers, "
            f"which make {replicas} replica(s). Set it to {replicas} or null."
        )
    if isinstance(layout, DTensorConfig):
        _check_shards(layout, workers, key)


def why_no_four_bits(spec: ModelSpec, section: str) -> str | None:
    """Return why this model cannot be held in 4 bits in this layout, or None if it can."""
    layout = spec.layout
    key = f"{section}.{layout.backend}_cfg"
    if not isinstance(layout, DTensorConfig):
        return f"Megatron has no 4-bit layers. Set {key}.enabled=false."
    if layout.sizes.tensor > 1:
        return f"4-bit layers cannot be split. Set {key}.tensor_parallel_size=1, and use pipeline stages instead."
    if layout.cpu_offload:
        return f"FSDP does not offload 4-bit layers. Set {key}.cpu_offload=false."
    model = skeleton(spec.recipe.config())
    if stacked_experts(model):
        return "bitsandbytes cannot quantise stacked experts, which are most of this model's weights."
    if not quantizable_layers(model):
        return f"the decoder of a {model.config.model_type} model has no plain linear layers to quantise."
    return None


def _overrides_for(layout: Layout, sizes: Sizes, workers: int) -> Iterator[str]:
    """Yield the `key=value` overrides that give a layout these sizes."""
    for name, old, new in zip(layout.size_keys, layout.sizes, sizes, strict=False):
        if new != old:
            yield f"{name}={new}"
    if layout.layers_per_stage and len(layout.layers_per_stage) != sizes.pipeline:
        yield "layers_per_stage=null"
    if layout.data_parallel_size not in (None, workers // sizes.per_replica):
        yield "data_parallel_size=null"


@dataclass(frozen=True)
class _SizeChecker:
    """Tells which parallel sizes work for one model on a given number of workers."""

    layout: Layout
    config: Any
    packed: bool
    workers: int

    @cached_property
    def _model(self) -> Any:
        return skeleton(self.config)

    @cached_property
    def _tensor_plan(self) -> TensorParallelPlan | None:
        return TensorParallelPlan.of(self._model)

    def problem(self, sizes: Sizes) -> str | None:
        """Return why these sizes do not work, or None if they do."""
        text = self.config.get_text_config()
        layout = self.layout
        tensor, context, pipeline, expert = sizes
        if problem := _replica_problem(sizes, self.workers):
            return problem
        if is_vision_model(self.config) and sizes.per_replica > 1:
            return "a vision-language model is sharded by FSDP alone, without tensor, context or pipeline parallelism"
        if pipeline > text.num_hidden_layers:
            return f"{text.num_hidden_layers} layers do not fill {pipeline} stages"
        if pipeline > 1 and layout.backend == "dtensor" and not can_be_staged(self._model):
            return f"this {family_of(self.config).name} model cannot be cut into stages"
        if not self.packed and (context > 1 or (tensor > 1 and layout.sequence_parallel)):
            return "context or sequence parallelism needs packed samples, and this model's samples cannot be packed"
        if tensor > 1 and (problem := self._tensor_problem(text, tensor)):
            return problem
        is_ulysses = context > 1 and layout.context_parallel_method == "ulysses"
        if is_ulysses and text.num_attention_heads % (tensor * context):
            return (
                f"with Ulysses, unlike ring attention, the number of attention heads ({text.num_attention_heads}) "
                f"must be a multiple of the tensor size x the context size ({tensor * context})"
            )
        recurrent = family_of(self.config).recurrent_layer
        if recurrent and recurrent.heads and (heads := getattr(text, recurrent.heads)) % (tensor * context):
            return (
                f"the number of heads in the recurrent layers ({heads}) must be a multiple of "
                f"the tensor size x the context size ({tensor * context})"
            )
        if expert > 1:
            counts = {len(experts.down_proj) for experts in stacked_experts(self._model).values()}
            if not counts:
                return "the model has no experts that can be split"
            if uneven := [count for count in counts if count % expert]:
                return f"{uneven[0]} experts do not divide by {expert}"
        return _expert_problem(sizes, self.workers)

    def nearest(self) -> Sizes:
        """Return the working sizes that are closest in ratio to those asked for. Ties go to the larger replica."""
        asked = self.layout.sizes
        divisors = [n for n in range(1, self.workers + 1) if self.workers % n == 0]
        choices = [Sizes(*sizes) for sizes in product(divisors, repeat=len(self.layout.size_keys))]

        def distance(sizes: Sizes) -> tuple[float, int]:
            return round(sum(abs(math.log(a / b)) for a, b in zip(sizes, asked, strict=True)), 6), -sizes.per_replica

        return next(sizes for sizes in sorted(choices, key=distance) if not self.problem(sizes))

    def _tensor_problem(self, text: Any, ranks: int) -> str | None:
        family = family_of(self.config)
        counts = {"num_attention_heads": "attention heads"}
        if family.recurrent_layer and family.recurrent_layer.key_heads:
            counts[family.recurrent_layer.key_heads] = "key heads in its recurrent layers"
        if self.layout.backend == "megatron":
            counts["num_key_value_heads"] = "key-value heads"
            counts |= {"intermediate_size": "feed-forward units", "moe_intermediate_size": "units of an expert"}
            counts["shared_expert_intermediate_size"] = "units of the shared expert"
            if stacked_experts(self._model) and self.layout.sequence_parallel is False:
                return "Megatron's experts need sequence_parallel=true under tensor parallelism"
        elif not self._tensor_plan:
            return f"the attention of a {family.name} model cannot be split by head"
        else:
            for heads in self._tensor_plan.key_heads.values():
                if heads % ranks and ranks % heads:
                    return f"the model's {heads} key-value heads are neither a multiple nor a divisor of {ranks}"
        for name, things in counts.items():
            count = getattr(text, name, None)
            if count and count % ranks:
                return f"the model's {count} {things} do not divide by {ranks}"
        return None


def _replica_problem(sizes: Sizes, workers: int) -> str | None:
    if workers % sizes.per_replica:
        return (
            f"a replica takes {sizes.per_replica} workers (tensor x context x pipeline), "
            f"which does not divide the {workers} available"
        )
    return None


def _expert_problem(sizes: Sizes, workers: int) -> str | None:
    data_ranks = workers // (sizes.tensor * sizes.pipeline)
    if data_ranks % sizes.expert:
        return f"the {data_ranks} replicas and context ranks do not divide by {sizes.expert} for the experts"
    return None


def _check_shards(layout: DTensorConfig, workers: int, key: str) -> None:
    """Check `fsdp_size` and `reshard_after_forward`."""
    data_ranks = workers // (layout.sizes.tensor * layout.sizes.pipeline)
    shards = layout.fsdp_size or data_ranks
    reshard = layout.reshard_after_forward
    if data_ranks % shards:
        nearest = min((n for n in range(data_ranks, 0, -1) if data_ranks % n == 0), key=lambda n: abs(n - shards))
        raise UserError(
            f"{key}.fsdp_size: {shards} does not divide {data_ranks} workers. The nearest that does is {nearest}."
        )
    if not isinstance(reshard, bool) and not (1 < reshard < shards and shards % reshard == 0):
        raise UserError(
            f"{key}.reshard_after_forward: give true, false, or a divisor of the {shards} shards "
            f"other than 1 and {shards}"
        )
    if not isinstance(reshard, bool) and data_ranks < workers:  # FSDP would form groups as if there were no others
        raise UserError(f"{key}.reshard_after_forward: with tensor or pipeline parallelism, give true or false")


def _check_kernels(layout: DTensorConfig, config: Any, shape: ClusterShape, key: str) -> None:
    """Check `liger` and `compile`."""
    if layout.liger and layout.compile:
        raise UserError(f"{key}: liger and compile both replace the norms and feed-forward blocks, so set only one")
    family = family_of(config)
    if layout.liger and not family.liger:
        raise UserError(f"{key}.liger: this is for {families_with(lambda each: each.liger)} models, not {family.name}")
    if layout.liger and not importlib.util.find_spec("liger_kernel"):
        raise UserError(f"{key}.liger: Liger is not installed. {how_to_install('liger')}")
    if layout.liger and shape.device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError(f"{key}.liger: Liger's kernels need a GPU")
