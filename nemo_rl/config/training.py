"""Options that every training algorithm has in its section."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.conditions import NO_VALIDATION
from nemo_rl.config.marks import BY_CONTENT, COMMON, SAME_RESULT, UnusedIf, unused_unless, unused_when
from nemo_rl.config.section import Section

Decay = Annotated[float, Field(ge=0, lt=1)]
OptimizerName = Literal["adamw", "adamw_8bit", "muon"]


_NOT_MUON = unused_unless("optimizer", "muon")
_NO_WARMUP = UnusedIf("there is no warm-up", lambda run: not (run.section.warmup_steps or run.section.warmup_ratio))
_SCHEDULE_HAS_NO_LENGTH = UnusedIf(
    "{section}.lr_schedule is constant and there is no warmup_ratio",
    lambda run: run.section.lr_schedule == "constant" and not run.section.warmup_ratio,
)


class UpdateConfig(Section):
    """The optimizer, the learning rate schedule and the batch sizes of one model."""

    optimizer: OptimizerName = "adamw"
    """The optimizer of the matrices of linear layers and experts, or of their LoRA factors. `adamw_8bit` keeps its
    moments in 8 bits, and needs the `bitsandbytes` extra. Embeddings, the head, norms and biases always take AdamW."""
    weight_decay: NonNegativeFloat = 0.01
    """The decoupled weight decay."""
    decay_norms_and_biases: Annotated[bool, unused_when("weight_decay", 0)] = True
    """Apply the weight decay to every trained parameter. False leaves out norms and biases, as transformers' `Trainer`
    does."""
    adam_betas: tuple[Decay, Decay] = (0.9, 0.999)
    """AdamW's beta1 and beta2."""
    adam_eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    muon_momentum: Annotated[Decay, _NOT_MUON] = 0.95
    """The decay of Muon's momentum."""
    muon_nesterov: Annotated[bool, _NOT_MUON] = True
    """Whether Muon's momentum is Nesterov's."""
    muon_scale: Annotated[PositiveFloat, _NOT_MUON] = 0.2
    """The root mean square of Muon's update, as a multiple of the learning rate. 0.2 is about that of AdamW's, so its
    learning rate carries over."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Clip the gradient to this norm. Null does not clip."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises linearly to its peak."""
    warmup_ratio: float = Field(0.0, ge=0, le=1)
    """The length of the warm-up as a fraction of all steps, instead of `warmup_steps`."""
    warmup_rounds_down: Annotated[bool, unused_when("warmup_ratio", 0)] = False
    """Round the steps that `warmup_ratio` gives down, as verl does. False rounds up, as transformers does."""
    warmup_start_ratio: Annotated[float, _NO_WARMUP] = Field(0.0, ge=0, le=1)
    """The learning rate at the start of the warm-up, as a fraction of the peak."""
    warmup_counts_from_zero: Annotated[bool, _NO_WARMUP] = False
    """The first step takes the warm-up's starting rate itself, and the peak comes one step after the warm-up's last, as
    in transformers. If false, the first step is already one step's rise above that rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays after the warm-up."""
    min_lr_ratio: Annotated[float, unused_when("lr_schedule", "constant")] = Field(0.0, ge=0, le=1)
    """The learning rate that the decay ends at, as a fraction of the peak."""
    lr_cycles: Annotated[PositiveFloat, unused_unless("lr_schedule", "cosine")] = 0.5
    """The number of periods of the `cosine` schedule. With 0.5 the rate falls once, and with 1 it rises again."""
    lr_total_steps: Annotated[PositiveInt | None, _SCHEDULE_HAS_NO_LENGTH] = None
    """The number of steps that the schedule spans. After them the rate keeps its last value. Null is the length of the
    run."""
    global_batch_size: PositiveInt | None = None
    """The number of samples in one optimizer update. Null is all samples of a step."""
    micro_batch_size: Annotated[PositiveInt | None, SAME_RESULT] = None
    """The number of samples in one forward pass, instead of `max_tokens_per_micro_batch`."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("set warmup_steps or warmup_ratio, not both")
        self.require_micro_batches_divide(self.global_batch_size)
        return self

    def require_micro_batches_divide(self, update: int | None) -> None:
        """Raise a `ValueError` unless an update of this many samples splits into whole micro-batches."""
        if update and self.micro_batch_size and update % self.micro_batch_size:
            raise ValueError(
                f"micro_batch_size ({self.micro_batch_size}) must divide the {update} samples of an update "
                "(global_batch_size)"
            )


class TrainingConfig(UpdateConfig):
    """Options that every training algorithm has."""

    global_batch_size: Annotated[PositiveInt | None, COMMON, BY_CONTENT] = None
    """The number of samples in one optimizer update. A preference pair counts as one. Null is all samples of a step in
    RL, and 32 otherwise."""
    gradient_accumulation_steps: Annotated[PositiveInt | None, BY_CONTENT] = None
    """Another way to set `global_batch_size`, which is then this x `micro_batch_size` x the number of replicas."""
    max_num_epochs: Annotated[PositiveInt | None, COMMON, SAME_RESULT] = None
    """The number of passes over the data. Null is as many as `max_num_steps` needs, or one if that is null too."""
    max_num_steps: Annotated[PositiveInt | None, COMMON, SAME_RESULT] = None
    """Stop after this many steps."""
    val_period: Annotated[PositiveInt | None, NO_VALIDATION, SAME_RESULT] = None
    """Validate every this many steps. The last step is always validated."""
    val_at_start: Annotated[bool, SAME_RESULT] = True
    """Validate before the first step."""
    val_batches: Annotated[PositiveInt | None, NO_VALIDATION, SAME_RESULT] = None
    """Validate on only this many steps' worth of rows, evenly spaced. Null uses every row."""
    learning_rate: NonNegativeFloat

    @model_validator(mode="after")
    def _accumulates_something(self) -> Self:
        if self.gradient_accumulation_steps and not (self.global_batch_size or self.micro_batch_size):
            raise ValueError("gradient_accumulation_steps needs micro_batch_size")
        return self
