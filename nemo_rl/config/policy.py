"""Options of the `policy` section."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.parallel import DTensorConfig, Layout, MegatronConfig, OffloadConfig, PolicyOffloadConfig
from nemo_rl.config.section import CUSTOM_PATTERN, Arguments, Location, Section

Precision = Literal["auto", "fp32", "bf16", "fp16"]


def is_jinja(chat_template: str) -> bool:
    return "{{" in chat_template


class LoraConfig(Section):
    rank: NonNegativeInt = 0
    """The adapter's rank. 0 trains all the weights."""
    alpha: PositiveFloat = 16.0
    """The adapter's output is scaled by alpha / rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input. It makes the result depend on the layout."""
    target_modules: str | list[str] = Field("all-linear", min_length=1)
    """The linear layers to adapt, by the end of their names (`q_proj`) or by a pattern (`*.layers.0.*`)."""
    exclude_modules: str | list[str] | None = None
    """Layers to leave out of those, named in the same ways."""
    init_method: Literal["kaiming", "xavier", "normal"] = "kaiming"
    """How the first factor is drawn. The second starts at 0."""

    def without(self, layers: list[str]) -> Self:
        if not (layers and self.rank):
            return self
        own = self.exclude_modules or []
        return self.model_copy(
            update={"exclude_modules": [*(own.split(",") if isinstance(own, str) else own), *layers]}
        )


class ModelConfig(Section):
    """How one model is held and run."""

    gradient_checkpointing: bool | None = None
    """Recompute each layer's activations in the backward pass: less memory for about a third more work. Null leaves it
    to the memory planner; on a CPU it is false."""
    max_tokens_per_micro_batch: PositiveInt | None = None
    """Token budget of one forward pass, in which shared tokens count once. A longer sample or pair runs alone. Null
    leaves it to the memory planner, up to 8192; on a CPU it is 1024, or up to 2048 to keep a group together."""
    hf_config_overrides: Arguments = Field(default_factory=dict)
    """Changes to the model's `config.json`, such as `rope_scaling`, `rope_theta` or `attn_implementation`."""
    backend: str | None = Field(None, pattern=f"^({CUSTOM_PATTERN})$")
    """A class of yours, as `PATH.py:NAME`, that trains this model in the layout of `dtensor_cfg` or `megatron_cfg`."""
    backend_kwargs: Arguments = Field(default_factory=dict)
    """Its options."""
    frozen: list[str] = Field(default_factory=list)
    """Weights that are not trained, by patterns for their names in transformers, such as `*.mlp.gate.*`."""
    lora: LoraConfig = LoraConfig()
    dtensor_cfg: DTensorConfig = DTensorConfig()
    megatron_cfg: MegatronConfig = MegatronConfig()
    offload: OffloadConfig = OffloadConfig()

    @property
    def layout(self) -> Layout:
        return self.megatron_cfg if self.megatron_cfg.enabled else self.dtensor_cfg

    def idle_keys(self, workers: int, device: str) -> Iterator[tuple[str, list[str]]]:
        """Why, and which of these options, have no effect on such workers."""
        layout, sizes = self.layout, self.layout.sizes
        own, other = ("megatron_cfg", "dtensor_cfg")[:: 1 if self.megatron_cfg.enabled else -1]
        unused = [f"{other}.{name}" for name in type(getattr(self, other)).model_fields if name != "enabled"]
        yield f"the backend is {layout.backend}", unused
        if not self.backend:
            yield "the backend is not your own", ["backend_kwargs"]
        if sizes.tensor == 1:
            yield "there is no tensor parallelism", [f"{own}.sequence_parallel"]
        if sizes.context == 1:
            yield "there is no context parallelism", [f"{own}.context_parallel_method"]
        if (self.dtensor_cfg.fsdp_size or workers // (sizes.tensor * sizes.pipeline)) == 1:
            yield "FSDP shards nothing here", ["dtensor_cfg.reshard_after_forward"]
        if device == "cpu":
            yield "the workers are CPUs", ["offload", "dtensor_cfg.cpu_offload"]
        elif layout is self.dtensor_cfg and self.dtensor_cfg.cpu_offload:
            held = ["offload.parameters", "offload.optimizer", "offload.reference"]
            yield "cpu_offload already keeps them on the CPU", held

    @model_validator(mode="after")
    def _has_one_backend(self) -> Self:
        if self.dtensor_cfg.enabled == self.megatron_cfg.enabled:
            state = "true" if self.megatron_cfg.enabled else "false"
            raise ValueError(
                f"dtensor_cfg.enabled and megatron_cfg.enabled are both {state}. "
                "Set dtensor_cfg.enabled=null, and megatron_cfg.enabled alone chooses the backend."
            )
        return self


class PolicyConfig(ModelConfig):
    model_name: Location = Field(min_length=1)
    """A causal or vision-language model: a Hub id, with `@REVISION` if you like, or the path or URL of a model,
    adapter, checkpoint or run."""
    tokenizer_name: Location | None = None
    """A model, in the same forms, whose tokenizer to use. Null takes the model's own."""
    chat_template: Location | None = None
    """`chatml`, `qwen`, `alpaca`, `plain`, a Jinja file or text, or a model whose template to use. Null takes the
    tokenizer's own."""
    chat_template_kwargs: Arguments = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`. They become its defaults in checkpoints and exports."""
    special_tokens: list[str] | None = None
    """Tokens to add to the vocabulary and train. Null adds those that `chat_template` needs."""
    processor_kwargs: Arguments = Field(default_factory=dict)
    """Settings of a vision-language model's processor, such as `max_pixels`. Exports keep them."""
    freeze_vision_tower: bool = False
    """Leave a vision-language model's image encoder untrained, also by LoRA."""
    max_seq_len: int | None = Field(None, ge=2)
    """Most tokens in a prompt plus its response. Null takes the model's limit, up to 4096."""
    precision: Precision = "auto"
    """The type to compute in; `auto` is the device's fastest. Trained weights and optimizer state are always fp32.
    `mixed_precision` (true or false), here or in the algorithm's section, is another spelling."""
    offload: PolicyOffloadConfig = PolicyOffloadConfig()
