"""Options that every training algorithm has in its section."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.section import Section

Decay = Annotated[float, Field(ge=0, lt=1)]


class UpdateConfig(Section):
    """How one model is updated."""

    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay, on every trained parameter."""
    adam_betas: tuple[Decay, Decay] = (0.9, 0.999)
    """AdamW's two decay rates."""
    adam_eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Scale the gradient down to this norm. Null never does."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises linearly to its peak."""
    warmup_ratio: float = Field(0.0, ge=0, le=1)
    """The warm-up as a share of all steps, in place of `warmup_steps`."""
    warmup_start_ratio: float = Field(0.0, ge=0, le=1)
    """The rate that the warm-up rises from, as a share of the peak."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    min_lr_ratio: float = Field(0.0, ge=0, le=1)
    """The floor that it falls towards, as a share of the peak."""
    lr_cycles: PositiveFloat = 0.5
    """The periods of `cosine`. A half falls once, and a whole one rises again."""
    lr_total_steps: PositiveInt | None = None
    """The steps that the schedule spans, after which the rate stays at its last value. Null is the run's."""
    global_batch_size: PositiveInt | None = None
    """Samples in one optimizer update; a preference pair counts as one. Null is the whole step in RL, and else 32."""
    micro_batch_size: PositiveInt | None = None
    """Samples in one forward pass, in place of `max_tokens_per_micro_batch`."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("set warmup_steps or warmup_ratio, not both")
        self.require_micro_batches_divide(self.global_batch_size)
        return self

    def require_micro_batches_divide(self, update: int | None) -> None:
        if update and self.micro_batch_size and update % self.micro_batch_size:
            raise ValueError(
                f"micro_batch_size ({self.micro_batch_size}) must divide the {update} samples of an update "
                "(global_batch_size)"
            )


class TrainingConfig(UpdateConfig):
    gradient_accumulation_steps: PositiveInt | None = None
    """Without `global_batch_size`, that is this times `micro_batch_size` times the replicas."""
    max_num_epochs: PositiveInt | None = None
    """Passes over the data. Null is as many as `max_num_steps` takes, or one if that is null too."""
    max_num_steps: PositiveInt | None = None
    """Stop after this many steps."""
    val_period: PositiveInt | None = None
    """Validate every so many steps. The last step is always validated."""
    val_at_start: bool = True
    """Validate before the first step."""
    val_batches: PositiveInt | None = None
    """Validate on only this many steps' worth of rows, evenly spaced. Null takes every row."""
    learning_rate: NonNegativeFloat

    @model_validator(mode="after")
    def _accumulates_something(self) -> Self:
        if self.gradient_accumulation_steps and not (self.global_batch_size or self.micro_batch_size):
            raise ValueError("gradient_accumulation_steps needs micro_batch_size")
        return self
