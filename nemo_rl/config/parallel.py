"""How a model is spread over the workers. None of it changes the result."""

from itertools import accumulate, pairwise
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field, PositiveInt, field_validator

from nemo_rl.config.section import Arguments, Section

# Of `transformer_config_kwargs`.
CHANGES_THE_RESULT = (
    "hidden_dropout",
    "moe_aux_loss_coeff",
    "moe_z_loss_coeff",
    "moe_router_load_balancing_type",
    "moe_expert_capacity_factor",
    "moe_token_drop_policy",
)


class Sizes(NamedTuple):
    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    expert: int = 1  # among the replicas and context ranks, so it takes no workers of its own

    @property
    def per_replica(self) -> int:
        return self.tensor * self.context * self.pipeline


class Layout(Section):
    backend: ClassVar[str]
    size_keys: ClassVar[tuple[str, ...]]  # in the order of `Sizes`

    enabled: bool | None = None
    data_parallel_size: PositiveInt | None = None
    """Replicas that split each batch. It must equal the workers that the other sizes leave, which null takes."""
    sequence_parallel: bool | None = None
    """Under tensor parallelism, also split the tokens between blocks. Null does wherever samples are packed."""
    context_parallel_size: PositiveInt = 1
    """Workers that split each micro-batch's tokens."""
    context_parallel_method: Literal["auto", "ulysses", "ring"] = "auto"
    """`ulysses` trades tokens for heads, and `ring` passes keys round. `auto` is `ulysses` where the heads divide."""
    layers_per_stage: list[PositiveInt] | None = None
    """The layers of each pipeline stage. Null is as even as can be."""

    @property
    def sizes(self) -> Sizes:
        return Sizes(*(getattr(self, key) for key in self.size_keys))

    @property
    def is_default(self) -> bool:
        return self.model_dump() == type(self)().model_dump()

    def stages(self, layers: int) -> list[range]:
        """Unless the user chose, the last stage, which has the head too, is the last to get one more."""
        count = self.sizes.pipeline
        lengths = self.layers_per_stage or [layers // count + (stage < layers % count) for stage in range(count)]
        return [range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


class DTensorConfig(Layout):
    backend = "dtensor"
    size_keys = ("tensor_parallel_size", "context_parallel_size", "pipeline_parallel_size")

    enabled: bool | None = None
    """Train the transformers model with plain PyTorch. Null does unless Megatron is enabled."""
    tensor_parallel_size: PositiveInt = 1
    """Workers that split each layer's heads and units, and the vocabulary."""
    pipeline_parallel_size: PositiveInt = 1
    """Stages that split the layers."""
    fsdp_size: PositiveInt | None = None
    """Replicas and context ranks that shard one copy of the weights; further ones hold more copies. Null is all."""
    reshard_after_forward: bool | int = True
    """Free a layer's gathered weights until its backward pass. A number keeps them sharded over only so many ranks."""
    cpu_offload: bool = False
    """Keep weights, gradients and optimizer on the CPU throughout, and bring one layer at a time to the GPU."""
    compile: bool = False
    """Run norms and feed-forward blocks through `torch.compile`."""
    liger: bool = False
    """Run RMS norms and SwiGLU on Liger's kernels, from the `liger` extra."""

    @field_validator("fsdp_size", mode="before")
    @classmethod
    def _minus_one_is_all(cls, size: Any) -> Any:
        return None if size == -1 else size


class MegatronOptimizerConfig(Section):
    type: Literal["adamw"] = "adamw"
    """The optimizer. `lr` and `weight_decay` here, and `type`, `warmup_steps` and `total_steps` under
    `megatron_cfg.scheduler`, are other spellings of the algorithm's `learning_rate`, `weight_decay`, `lr_schedule`,
    `warmup_steps` and `lr_total_steps`."""


class MegatronConfig(Layout):
    backend = "megatron"
    size_keys = (
        "tensor_model_parallel_size",
        "context_parallel_size",
        "pipeline_model_parallel_size",
        "expert_model_parallel_size",
    )

    enabled: bool = False
    """Train with Megatron Core, from the `megatron` extra."""
    tensor_model_parallel_size: PositiveInt = 1
    """Workers that split each layer's heads and units, and the vocabulary."""
    pipeline_model_parallel_size: PositiveInt = 1
    """Stages that split the layers."""
    expert_model_parallel_size: PositiveInt = 1
    """Replicas and context ranks that split the experts."""
    transformer_config_kwargs: Arguments = Field(default_factory=dict)
    """Settings of Megatron's `TransformerConfig`, such as `recompute_granularity`."""
    optimizer: MegatronOptimizerConfig = MegatronOptimizerConfig()


class OffloadConfig(Section):
    parameters: bool | None = None
    """Keep the weights and AdamW's moments in the CPU's memory while another role uses the GPUs. Null leaves it to the
    memory planner."""
    optimizer: bool | None = None
    """Keep AdamW's moments there always, except during its step. Null leaves it to the memory planner."""
    activations: bool | None = None
    """Keep there what the backward pass needs from the forward pass. Null leaves it to the memory planner."""


class PolicyOffloadConfig(OffloadConfig):
    reference: bool | None = None
    """Keep the reference's weights there while it is not in use. Null leaves it to the memory planner."""
    reward_model: bool | None = None
    """Keep a reward model's weights there while it is not in use. Null leaves it to the memory planner."""
    teacher: bool | None = None
    """Keep a teacher's weights there while it is not in use. Null leaves it to the memory planner."""
