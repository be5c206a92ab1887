"""Options of the `policy` section."""

from typing import Literal

from pydantic import Field, PositiveInt, field_validator

from nemo_rl.config.section import Section

Precision = Literal["auto", "fp32", "bf16", "fp16"]


class DTensorConfig(Section):
    enabled: bool = True
    """Train with plain PyTorch, sharded by FSDP2 where there are several workers."""
    data_parallel_size: PositiveInt | None = None
    """Workers that split each batch. It must equal the cluster's workers, which null takes."""

    @field_validator("enabled")
    @classmethod
    def _is_the_only_backend(cls, enabled: bool) -> bool:
        if not enabled:
            raise ValueError("there is no other training backend")
        return enabled


class PolicyConfig(Section):
    model_name: str = Field(min_length=1)
    """A Hugging Face causal language model: a Hub id or a folder."""
    tokenizer_name: str | None = None
    """A Hub id or a folder. Null takes the model's own."""
    chat_template: str | None = None
    """A Jinja file, or a model whose template to use. Null takes the tokenizer's own."""
    max_seq_len: int | None = Field(None, ge=2)
    """Most tokens in a prompt plus its response. Null takes the model's limit, up to 4096."""
    precision: Precision = "auto"
    """The type to compute in; `auto` is the device's fastest. Weights and optimizer state are always fp32.
    `mixed_precision` (true or false), here or in the algorithm's section, is another spelling."""
    gradient_checkpointing: bool = False
    """Recompute each layer's activations in the backward pass: less memory for about a third more work."""
    max_tokens_per_micro_batch: PositiveInt | None = None
    """Token budget of one forward pass, in which shared tokens count once. A longer sample runs alone. Null is 8192 on
    a GPU; on a CPU it is 1024, or up to 2048 to keep a group together."""
    dtensor_cfg: DTensorConfig = DTensorConfig()
