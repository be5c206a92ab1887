"""Options of how a model is spread over the workers: `dtensor_cfg`, `megatron_cfg` and `offload`."""

from itertools import accumulate, pairwise
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, PositiveInt, field_validator

from nemo_rl.config.conditions import NO_REFERENCE, NO_REWARD_MODEL, NO_TEACHER, SAMPLING_ONLY, TRAINING_ONLY
from nemo_rl.config.marks import Context, SameResult, UnusedIf, UsualValue, only_in, unused_when
from nemo_rl.config.section import Arguments, Section

# The entries of `transformer_config_kwargs` that change what is learned, and not only how it is computed.
CHANGES_THE_RESULT = (
    "hidden_dropout",
    "moe_aux_loss_coeff",
    "moe_z_loss_coeff",
    "moe_router_load_balancing_type",
    "moe_expert_capacity_factor",
    "moe_token_drop_policy",
)


def _shards_nothing(run: Context) -> bool:
    sizes = run.section.sizes
    all_ranks = run.facts.workers_of(run.role).total // (sizes.tensor * sizes.pipeline)
    return bool((run.section.fsdp_size or all_ranks) == 1)


def _fsdp_offloads(run: Context) -> bool:
    trains_with_fsdp = run.config.algorithm != "eval" and not run.model.megatron_cfg.enabled
    return trains_with_fsdp and run.model.dtensor_cfg.cpu_offload


def _has_own_devices(role: str, name: str) -> UnusedIf:
    return UnusedIf(f"the {name} has devices of its own", lambda run: role in run.facts.workers)


ON_CPUS = UnusedIf("the workers run on CPUs", lambda run: not run.facts.workers_of(run.role).on_gpus)
_OTHER_BACKEND = UnusedIf(
    "the other training backend is in use (megatron_cfg.enabled)", lambda run: run.section is not run.model.layout
)
_NO_TENSOR_PARALLELISM = UnusedIf("there is no tensor parallelism", lambda run: run.section.sizes.tensor == 1)
_NOTHING_SHARDED = UnusedIf("FSDP has only one rank to shard over", _shards_nothing)
_FSDP_OFFLOADS = UnusedIf("dtensor_cfg.cpu_offload already keeps them in CPU memory", _fsdp_offloads)
_OWN_DEVICES = UnusedIf(
    "the model is a critic with devices of its own", lambda run: run.role == "critic" and "critic" in run.facts.workers
)
_OWN_REFERENCE_DEVICES = _has_own_devices("reference", "reference model")
_OWN_REWARD_DEVICES = _has_own_devices("reward", "reward model")
_OWN_TEACHER_DEVICES = _has_own_devices("teacher", "teacher")
_SELF_TEACHER = UnusedIf("the teacher is the policy with its adapter off", lambda run: run.config.teacher_is_the_policy)


class Sizes(NamedTuple):
    """The degree of each kind of parallelism."""

    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    expert: int = 1  # among the replicas and context ranks, so it takes no workers of its own

    @property
    def per_replica(self) -> int:
        return self.tensor * self.context * self.pipeline


class Layout(Section):
    """Parallelism options that both training backends have."""

    backend: ClassVar[str]
    size_keys: ClassVar[tuple[str, ...]]  # in the order of `Sizes`

    enabled: bool | None = None
    data_parallel_size: Annotated[PositiveInt | None, _OTHER_BACKEND] = None
    """The number of model replicas that split each batch. It must equal the number of workers divided by the other
    sizes, which null works out."""
    sequence_parallel: Annotated[bool | None, _OTHER_BACKEND, _NO_TENSOR_PARALLELISM] = None
    """With tensor parallelism, also split the tokens among the workers between blocks. Null does so whenever samples
    are packed."""
    context_parallel_size: Annotated[PositiveInt, _OTHER_BACKEND] = 1
    """The number of workers that split each micro-batch's tokens."""
    context_parallel_method: Annotated[
        Literal["auto", "ulysses", "ring"], _OTHER_BACKEND, unused_when("context_parallel_size", 1)
    ] = "auto"
    """`ulysses` gives each worker all tokens for some attention heads. `ring` passes keys and values from worker to
    worker. `auto` is `ulysses` if the heads divide evenly."""
    layers_per_stage: Annotated[list[PositiveInt] | None, _OTHER_BACKEND] = None
    """The number of layers in each pipeline stage. Null divides them as evenly as possible."""

    @property
    def sizes(self) -> Sizes:
        return Sizes(*(getattr(self, key) for key in self.size_keys))

    @property
    def is_default(self) -> bool:
        given = self.model_dump()
        if given.get("compile") is False:  # recipes of other libraries say so for every model
            given["compile"] = None
        return given == type(self)().model_dump()

    def stages(self, layers: int) -> list[range]:
        """Return the layers of each pipeline stage."""
        lengths = self.layers_per_stage
        if not lengths:
            each, left_over = divmod(layers, self.sizes.pipeline)
            # The first stages get the extra layers, because the last one has the output head too.
            lengths = [each + 1] * left_over + [each] * (self.sizes.pipeline - left_over)
        return [range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


class DTensorConfig(Layout):
    """Options of the default training backend, which uses PyTorch's FSDP and DTensor."""

    backend = "dtensor"
    size_keys = ("tensor_parallel_size", "context_parallel_size", "pipeline_parallel_size", "expert_parallel_size")

    enabled: bool | None = None
    """Train the transformers model with plain PyTorch. Null does so unless Megatron is enabled."""
    tensor_parallel_size: Annotated[PositiveInt, _OTHER_BACKEND] = 1
    """The number of workers that split each layer's attention heads and hidden units, and the vocabulary."""
    pipeline_parallel_size: Annotated[PositiveInt, _OTHER_BACKEND] = 1
    """The number of pipeline stages that split the layers."""
    expert_parallel_size: Annotated[PositiveInt, _OTHER_BACKEND] = 1
    """The number of data-parallel and context-parallel ranks that split the experts."""
    fsdp_size: Annotated[PositiveInt | None, _OTHER_BACKEND] = None
    """The number of data-parallel and context-parallel ranks that shard one copy of the weights. Further ranks hold
    further copies. Null shards over all."""
    reshard_after_forward: Annotated[bool | int, _OTHER_BACKEND, _NOTHING_SHARDED] = True
    """Free a layer's gathered weights between its forward and backward passes. A number keeps them sharded over only
    that many ranks."""
    cpu_offload: Annotated[bool, _OTHER_BACKEND, ON_CPUS] = False
    """Keep weights, gradients and optimizer on the CPU throughout, and bring one layer at a time to the GPU."""
    compile: Annotated[bool | None, _OTHER_BACKEND] = None
    """Compile the fused norms, RoPE and gated activations. Null does so in a run that is long enough to repay it."""
    liger: Annotated[bool, _OTHER_BACKEND] = False
    """Run RMS norms and SwiGLU on Liger's kernels, from the `liger` extra."""

    @field_validator("fsdp_size", mode="before")
    @classmethod
    def _minus_one_is_all(cls, size: Any) -> Any:
        return None if size == -1 else size


class MegatronOptimizerConfig(Section):
    """The optimizer as a Megatron config names it."""

    type: Literal["adamw"] = "adamw"
    """The optimizer. `lr` and `weight_decay` here, and `type`, `warmup_steps` and `total_steps` under
    `megatron_cfg.scheduler`, are other spellings of the algorithm's `learning_rate`, `weight_decay`, `lr_schedule`,
    `warmup_steps` and `lr_total_steps`."""


class MegatronConfig(Layout):
    """Options of the Megatron Core training backend."""

    backend = "megatron"
    size_keys = (
        "tensor_model_parallel_size",
        "context_parallel_size",
        "pipeline_model_parallel_size",
        "expert_model_parallel_size",
    )

    enabled: bool = False
    """Train with Megatron Core, from the `megatron` extra."""
    tensor_model_parallel_size: Annotated[PositiveInt, _OTHER_BACKEND] = 1
    """The number of workers that split each layer's attention heads and hidden units, and the vocabulary."""
    pipeline_model_parallel_size: Annotated[PositiveInt, _OTHER_BACKEND] = 1
    """The number of pipeline stages that split the layers."""
    expert_model_parallel_size: Annotated[PositiveInt, _OTHER_BACKEND] = 1
    """The number of data-parallel and context-parallel ranks that split the experts."""
    transformer_config_kwargs: Annotated[Arguments, _OTHER_BACKEND, SameResult(except_for=CHANGES_THE_RESULT)] = Field(
        default_factory=dict
    )
    """Settings of Megatron's `TransformerConfig`, such as `recompute_granularity`."""
    optimizer: MegatronOptimizerConfig = MegatronOptimizerConfig()


class OffloadConfig(Section):
    """What a trained model keeps in CPU memory, to leave room on its GPUs."""

    parameters: Annotated[bool | None, SAMPLING_ONLY, _OWN_DEVICES, _FSDP_OFFLOADS] = None
    """Keep the weights and the optimizer's state in CPU memory while another role uses the GPUs. Null lets the memory
    planner decide."""
    optimizer: Annotated[bool | None, TRAINING_ONLY, _FSDP_OFFLOADS, UsualValue(False)] = None
    """Keep the optimizer's state in CPU memory except during its step. Null lets the memory planner decide."""
    activations: Annotated[bool | None, TRAINING_ONLY, UsualValue(False)] = None
    """Keep the activations that the backward pass needs in CPU memory. Null lets the memory planner decide."""


class PolicyOffloadConfig(OffloadConfig):
    """What the policy, and the models that share its GPUs, keep in CPU memory."""

    reference: Annotated[
        bool | None, SAMPLING_ONLY, TRAINING_ONLY, NO_REFERENCE, _OWN_REFERENCE_DEVICES, _FSDP_OFFLOADS
    ] = None
    """Keep the reference model's weights in CPU memory while it is not in use. Null lets the memory planner decide."""
    reward_model: Annotated[bool | None, SAMPLING_ONLY, NO_REWARD_MODEL, _OWN_REWARD_DEVICES] = None
    """Keep a reward model's weights in CPU memory while it is not in use. Null lets the memory planner decide."""
    teacher: Annotated[bool | None, only_in("distill", "sft"), NO_TEACHER, _OWN_TEACHER_DEVICES, _SELF_TEACHER] = None
    """Keep the teacher's weights in CPU memory while it is not in use. Null lets the memory planner decide."""
