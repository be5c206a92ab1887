"""Options of the `generation` section."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from nemo_rl.config.section import Arguments, Section


class VllmConfig(Section):
    gpu_memory_utilization: float = Field(0.5, gt=0, lt=1)
    """Share of each GPU's memory that vLLM holds while it samples. It hands that back for training."""
    enforce_eager: bool = False
    """Do without compilation and CUDA graphs: a quicker start and slower sampling."""
    engine_kwargs: Arguments = Field(default_factory=dict)
    """More of vLLM's `EngineArgs`."""


class GenerationConfig(Section):
    backend: Literal["auto", "builtin", "vllm"] = "auto"
    """The engine. `auto` is vLLM on GPUs where it is installed, and else `builtin`."""
    temperature: NonNegativeFloat = 1.0
    """Divides the logits, in sampling and in training alike. In `eval`, 0 takes the likeliest token."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the fewest tokens that hold this much probability."""
    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens. Null takes all."""
    max_new_tokens: PositiveInt | None = None
    """Most tokens in a response. Null is all that `policy.max_seq_len` leaves."""
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None
    """Tokens that end a response. Null takes every end token of the model and its tokenizer."""
    max_num_seqs: PositiveInt = 256
    """Most responses that one engine samples at a time."""
    vllm_cfg: VllmConfig = VllmConfig()

    @property
    def cuts_off(self) -> bool:
        return self.top_p < 1 or self.top_k is not None


class ValidationSamplingConfig(Section):
    temperature: NonNegativeFloat = 0.0
    """Temperature in validation; 0 takes the likeliest token."""
    top_p: float = Field(1.0, gt=0, le=1)
    """As `generation.top_p`, in validation."""
    top_k: PositiveInt | None = None
    """As `generation.top_k`, in validation."""
    max_new_tokens: PositiveInt | None = None
    """Most tokens in a validation response. Null inherits `generation.max_new_tokens`."""
