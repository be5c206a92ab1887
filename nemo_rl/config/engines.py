"""Options of the engines that others make: `generation.vllm_cfg` and `generation.sglang_cfg`."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from nemo_rl.config.section import Arguments, Section


class EngineConfig(Section):
    tensor_parallel_size: PositiveInt = 1
    """Workers that share each layer of one replica."""
    pipeline_parallel_size: PositiveInt = 1
    """Stages of one replica. There are as many replicas as the engines' workers allow."""
    expert_parallel_size: PositiveInt = 1
    """Tensor-parallel workers among which whole experts are dealt out. For vLLM it is 1 or all of them."""
    gpu_memory_utilization: float | None = Field(None, gt=0, lt=1)
    """Share of each GPU's memory for the engine's weights and cache. Null leaves it to the memory planner, which gives
    it what the other roles leave."""
    enforce_eager: bool = False
    """Do without compilation and CUDA graphs: a quicker start and slower sampling."""
    enable_prefix_caching: bool | None = None
    """Compute a prompt once for all its responses. Null leaves it to the engine, which does so where it can."""
    enable_chunked_prefill: bool | None = None
    """Take a long prompt in over several passes. Null leaves it to the engine."""
    max_num_batched_tokens: PositiveInt | None = None
    """Most tokens in one pass. Null leaves it to the engine."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The engine's compute type. `auto` inherits `policy.precision`."""
    engine_kwargs: Arguments = Field(default_factory=dict)
    """More of the engine's own arguments: vLLM's `EngineArgs`, or SGLang's `ServerArgs`."""

    @property
    def workers_per_replica(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def tokens_per_pass(self) -> int | None:
        """`max_num_batched_tokens`, wherever the user has set it."""
        return self.max_num_batched_tokens or self.engine_kwargs.get("max_num_batched_tokens")

    @model_validator(mode="after")
    def _experts_divide(self) -> Self:
        if self.tensor_parallel_size % self.expert_parallel_size:
            raise ValueError("expert_parallel_size must divide tensor_parallel_size, whose workers hold the experts")
        return self


class VllmConfig(EngineConfig):
    max_model_len: PositiveInt | None = None
    """The engine's own limit on prompt plus response. Null inherits `policy.max_seq_len`, which it must reach."""
    load_format: str = "dummy"
    """How vLLM fills its weights at the start. The policy's replace them before it samples, so `dummy` reads none."""
    download_dir: str | None = None
    """Where vLLM keeps the weights that another `load_format` downloads."""
    seed: int | None = None
    """The seed of vLLM's own generators. Samples have seeds of their own, which derive from `seed`."""
    trust_remote_code: bool | None = None
    """Let vLLM run code from the model's folder."""
    disable_log_stats: bool | None = None
    """False has vLLM log its throughput and the use of its cache."""

    @model_validator(mode="after")
    def _experts_span_a_stage(self) -> Self:
        if self.expert_parallel_size not in (1, self.tensor_parallel_size):
            raise ValueError("expert_parallel_size must be 1 or tensor_parallel_size")
        return self


class SglangConfig(EngineConfig):
    python: str | None = None
    """The Python of an environment that has SGLang. Null builds one with uv on first use."""
    env_vars: Arguments = Field(default_factory=dict)
    """More environment variables for SGLang's processes, which inherit all but `PYTHONPATH` and `PYTHONHOME`."""
    disable_log_stats: bool = True
    """False shows SGLang's own log, with its throughput and the use of its cache."""

    @model_validator(mode="after")
    def _variables_are_plain(self) -> Self:
        if names := [name for name, value in self.env_vars.items() if not isinstance(value, str | int | float)]:
            raise ValueError(f"env_vars: {', '.join(names)} must be a text or a number")
        return self
