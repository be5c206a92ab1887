"""Options of the `generation.vllm_cfg` and `generation.sglang_cfg` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from nemo_rl.config.marks import UsualValue
from nemo_rl.config.section import Arguments, Section

# What a null `gpu_memory_utilization` means on a GPU of unknown size.
USUAL_GPU_SHARE = 0.5


class EngineConfig(Section):
    """Options that vLLM and SGLang have in common."""

    tensor_parallel_size: PositiveInt = 1
    """The number of workers that split each layer of one engine replica."""
    pipeline_parallel_size: PositiveInt = 1
    """The number of pipeline stages in one replica. There are as many replicas as fit on the engines' workers."""
    expert_parallel_size: PositiveInt = 1
    """The number of tensor-parallel workers that the experts are divided among. For vLLM it is 1 or
    `tensor_parallel_size`."""
    gpu_memory_utilization: Annotated[float | None, UsualValue(USUAL_GPU_SHARE)] = Field(None, gt=0, lt=1)
    """The fraction of each GPU's memory for the engine's weights and KV cache. Null lets the memory planner give it
    what the other roles do not need."""
    enforce_eager: bool = False
    """Turn off compilation and CUDA graphs. The engine starts sooner and samples more slowly."""
    enable_prefix_caching: bool | None = None
    """Compute a prompt once for all its responses. Null lets the engine decide, which does so where it can."""
    enable_chunked_prefill: bool | None = None
    """Process a long prompt over several forward passes. Null lets the engine decide."""
    max_num_batched_tokens: PositiveInt | None = None
    """The maximum number of tokens in one forward pass. Null lets the engine decide."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The data type that the engine computes in. `auto` uses `policy.precision`."""
    engine_kwargs: Arguments = Field(default_factory=dict)
    """Further arguments for the engine, from vLLM's `EngineArgs` or SGLang's `ServerArgs`."""

    @property
    def workers_per_replica(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def tokens_per_pass(self) -> int | None:
        """`max_num_batched_tokens`, whether it is set as an option or in `engine_kwargs`."""
        return self.max_num_batched_tokens or self.engine_kwargs.get("max_num_batched_tokens")

    @model_validator(mode="after")
    def _experts_divide(self) -> Self:
        if self.tensor_parallel_size % self.expert_parallel_size:
            raise ValueError("expert_parallel_size must divide tensor_parallel_size, whose workers hold the experts")
        return self


class VllmConfig(EngineConfig):
    """Options of the vLLM engine."""

    max_model_len: PositiveInt | None = None
    """vLLM's own limit on the tokens of a prompt plus its response. It must be at least `policy.max_seq_len`, which
    null uses."""
    load_format: str = "dummy"
    """How vLLM loads its weights at the start. The policy's weights replace them before it samples, so `dummy` loads
    none."""
    download_dir: str | None = None
    """Where vLLM keeps the weights that another `load_format` downloads."""
    seed: int | None = None
    """The seed of vLLM's own random generators. Each sample has a separate seed, which derives from the run's
    `seed`."""
    trust_remote_code: bool | None = None
    """Ignored. It is accepted so that configs for NVIDIA's NeMo RL load."""
    disable_log_stats: bool | None = None
    """Set it to false to have vLLM log its throughput and cache usage."""

    @property
    def verifies_adaptively(self) -> bool:
        """Whether speculative decoding verifies a varying number of tokens."""
        speculation = self.engine_kwargs.get("speculative_config")
        return isinstance(speculation, dict) and bool(speculation.get("enable_adaptive_verification"))

    @property
    def can_return_masks(self) -> bool:
        """Whether vLLM can report the tokens that a cut-off left."""
        return not (self.verifies_adaptively or self.engine_kwargs.get("logits_processors"))

    @model_validator(mode="after")
    def _experts_span_a_stage(self) -> Self:
        if self.expert_parallel_size not in (1, self.tensor_parallel_size):
            raise ValueError("expert_parallel_size must be 1 or tensor_parallel_size")
        return self


class SglangConfig(EngineConfig):
    """Options of the SGLang engine."""

    python: str | None = None
    """The Python executable of an environment that has SGLang. Null builds such an environment with uv on first use."""
    env_vars: Arguments = Field(default_factory=dict)
    """Extra environment variables for SGLang's processes. They inherit all others except `PYTHONPATH` and
    `PYTHONHOME`."""
    disable_log_stats: bool = True
    """Set it to false to show SGLang's own log, with its throughput and cache usage."""

    @model_validator(mode="after")
    def _variables_are_plain(self) -> Self:
        if names := [name for name, value in self.env_vars.items() if not isinstance(value, str | int | float)]:
            raise ValueError(f"env_vars: {', '.join(names)} must be a text or a number")
        return self
