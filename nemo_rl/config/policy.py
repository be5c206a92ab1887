"""Options of the `policy` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.conditions import TEXT_MODEL, TRAINING_ONLY
from nemo_rl.config.marks import BY_CONTENT, COMMON, SAME_RESULT, SameResult, UnusedIf, UsualValue, unused_when
from nemo_rl.config.parallel import ON_CPUS, DTensorConfig, Layout, MegatronConfig, OffloadConfig, PolicyOffloadConfig
from nemo_rl.config.section import CUSTOM_PATTERN, Arguments, Location, Section

Precision = Literal["auto", "fp32", "bf16", "fp16"]


def is_jinja(chat_template: str) -> bool:
    """Return whether this is a template's text, and not its name or path."""
    return "{{" in chat_template


# The attention kernel changes only the speed. Any other entry changes the model.
ConfigOverrides = Annotated[Arguments, SameResult(only=("attn_implementation",))]

_BUILT_IN_BACKEND = unused_when("backend", None)
_FROM_AN_ADAPTER = UnusedIf("the adapter in {section}.init_from decides it", lambda run: run.section.init_from)
_NO_ADAPTER = UnusedIf("{section}.lora.rank is 0", lambda run: not run.section.lora.is_on)


class LoraConfig(Section):
    """A LoRA adapter, which is trained instead of the model's own weights."""

    rank: Annotated[NonNegativeInt, COMMON, _FROM_AN_ADAPTER] = 0
    """The rank of the LoRA adapter. 0 trains all the weights, without an adapter."""
    alpha: Annotated[PositiveFloat, _FROM_AN_ADAPTER] = 16.0
    """The adapter's output is scaled by alpha / rank."""
    dropout: Annotated[float, _FROM_AN_ADAPTER] = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input. It makes the result depend on the layout."""
    target_modules: Annotated[str | list[str], _FROM_AN_ADAPTER] = Field("all-linear", min_length=1)
    """The linear layers and experts to adapt, by the end of their names (`q_proj`, `experts`, `experts.down_proj`) or
    by a pattern (`*.layers.0.*`)."""
    exclude_modules: Annotated[str | list[str] | None, _FROM_AN_ADAPTER] = None
    """Layers to leave out of `target_modules`, named in the same ways."""
    init_method: Annotated[Literal["kaiming", "xavier", "normal"], _FROM_AN_ADAPTER] = "kaiming"
    """How LoRA's A matrix is initialised. The B matrix starts at 0."""
    init_from: Annotated[Location | None, BY_CONTENT] = None
    """The folder of a LoRA adapter in peft's format, which is trained further. It brings its own rank, alpha, dropout
    and layers. The reference is the model without it."""
    load_in_4bit: bool = False
    """QLoRA: quantise the frozen linear layers to NF4, with the `bitsandbytes` extra. A model that is in 4 bits already
    keeps its own codes, with or without this."""

    @property
    def is_on(self) -> bool:
        """Whether an adapter is trained. The rank of one from `init_from` is known only once the run is planned."""
        return bool(self.rank or self.init_from)

    def without(self, layers: list[str]) -> Self:
        """Return a copy that also excludes these layers."""
        if not (layers and self.rank):
            return self
        excluded = self.exclude_modules or []
        if isinstance(excluded, str):
            excluded = excluded.split(",")
        return self.model_copy(update={"exclude_modules": [*excluded, *layers]})


class ModelConfig(Section):
    """How a trained model is held and run. The policy and the critic both have these options."""

    gradient_checkpointing: Annotated[bool | None, TRAINING_ONLY, UsualValue(False), SAME_RESULT] = None
    """Recompute each layer's activations in the backward pass, which saves memory for about a third more work. Null
    lets the memory planner decide; on a CPU it is false."""
    max_tokens_per_micro_batch: Annotated[PositiveInt | None, SAME_RESULT] = None
    """The maximum number of tokens in one forward pass, counting a shared prompt once. A longer sample or pair runs
    alone. Null lets the memory planner choose up to 8192; on a CPU it is 1024, or up to 2048 to keep a group
    together."""
    hf_config_overrides: ConfigOverrides = Field(default_factory=dict)
    """Changes to the model's `config.json`, such as `rope_scaling`, `rope_theta` or `attn_implementation`."""
    backend: Annotated[str | None, TRAINING_ONLY] = Field(None, pattern=f"^({CUSTOM_PATTERN})$")
    """Your own training backend, as `PATH.py:NAME`. It uses the layout of `dtensor_cfg` or `megatron_cfg`."""
    backend_kwargs: Annotated[Arguments, TRAINING_ONLY, _BUILT_IN_BACKEND] = Field(default_factory=dict)
    """Keyword arguments for your own training backend."""
    frozen: Annotated[list[str], TRAINING_ONLY] = Field(default_factory=list)
    """Weights that are not trained, as patterns for their names in transformers, such as `*.mlp.gate.*`."""
    router_bias_update_rate: Annotated[NonNegativeFloat | dict[str, NonNegativeFloat], TRAINING_ONLY] = 0.0
    """How far each update moves a router's bias towards even loads on the experts, as in DeepSeek-V3, which used 0.001.
    0 leaves it as it was loaded. A mapping gives a rate for each `model_type`, and under `default` for the others."""
    lora: Annotated[LoraConfig, TRAINING_ONLY, _NO_ADAPTER] = LoraConfig()
    dtensor_cfg: Annotated[DTensorConfig, TRAINING_ONLY, SAME_RESULT] = DTensorConfig()
    megatron_cfg: Annotated[MegatronConfig, TRAINING_ONLY, SAME_RESULT] = MegatronConfig()
    offload: Annotated[OffloadConfig, ON_CPUS, SAME_RESULT] = OffloadConfig()

    @property
    def layout(self) -> Layout:
        """The section of the training backend that is in use."""
        return self.megatron_cfg if self.megatron_cfg.enabled else self.dtensor_cfg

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
    """The model that is trained or evaluated, and its tokenizer."""

    model_name: Annotated[Location, COMMON] = Field(min_length=1)
    """The model to start from. It is a causal or vision-language model: a Hub id, optionally with `@REVISION`, or the
    path or URL of a model, adapter, checkpoint or run."""
    tokenizer_name: Location | None = None
    """Use the tokenizer of this model, named in the same ways as `model_name`. Null uses the model's own."""
    chat_template: Location | None = None
    """The chat template: `chatml`, `qwen`, `alpaca`, `plain`, a Jinja file or text, or a model whose template to use.
    Null uses the tokenizer's own."""
    chat_template_kwargs: Arguments = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`. They become its defaults in checkpoints and exports."""
    special_tokens: list[str] | None = None
    """Tokens to add to the vocabulary and train. Null adds those that `chat_template` needs."""
    trust_remote_code: Annotated[bool, SAME_RESULT] = False
    """Run the code in the folder of a model or a tokenizer that transformers does not implement. This holds for all of
    the run's models, on every worker."""
    images: Annotated[bool | None, BY_CONTENT] = None
    """Whether a multimodal model is held whole and takes images, or only its language model is trained. Null decides by
    whether a row has an image or a video. Set it to true if they come only from tools, environments or the endpoint."""
    processor_kwargs: Annotated[Arguments, TEXT_MODEL] = Field(default_factory=dict)
    """Settings of a vision-language model's processor, such as `max_pixels`. Exports keep them."""
    freeze_vision_tower: Annotated[bool, TEXT_MODEL] = False
    """Leave a vision-language model's image encoder untrained, also by LoRA."""
    max_seq_len: Annotated[int | None, COMMON] = Field(None, ge=2)
    """The maximum number of tokens in a prompt plus its response. Null uses the model's limit, up to 4096."""
    precision: Precision = "auto"
    """The data type to compute in. `auto` is the fastest on the device. Trained weights always keep the precision of
    fp32. `mixed_precision` (true or false), here or in the algorithm's section, is another spelling."""
    offload: Annotated[PolicyOffloadConfig, ON_CPUS, SAME_RESULT] = PolicyOffloadConfig()
