"""Options of the `grpo`, `ppo` and `distill` sections."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.cluster import DevicesConfig
from nemo_rl.config.environment import EnvConfig, OptionalRewardEnvConfig
from nemo_rl.config.generation import ValidationSamplingConfig
from nemo_rl.config.objective import (
    AdvantageConfig,
    CriticAdvantageConfig,
    ImportanceSamplingConfig,
    KLEstimator,
    KLRewardConfig,
    PolicyLossConfig,
    ResamplingConfig,
)
from nemo_rl.config.policy import ModelConfig
from nemo_rl.config.rollouts import DynamicSamplingConfig, FireConfig, ShapingConfig
from nemo_rl.config.section import Arguments, Location, Section
from nemo_rl.config.training import TrainingConfig, UpdateConfig


class ReferenceConfig(Section):
    refresh: PositiveInt | Literal["epoch"] | None = None
    """Give the reference the policy's weights every so many steps, or after each `epoch`. Null never does."""
    cluster: DevicesConfig = DevicesConfig()


class RLConfig(TrainingConfig):
    learning_rate: NonNegativeFloat = 1e-6
    """The peak learning rate."""
    num_prompts_per_step: PositiveInt = 32
    """Prompts in one step."""
    num_generations_per_prompt: int
    num_epochs_per_step: PositiveInt = 1
    """Passes over one step's samples."""
    shuffle_updates: bool = True
    """Deal a step's groups out to its updates at random, anew in each pass. False keeps their order."""
    clip_ratio: float = Field(0.2, gt=0, lt=1)
    """How far a token's probability ratio may move from 1 before its gradient stops."""
    kl_coeff: NonNegativeFloat = 0.0
    """Weight in the loss of the KL divergence from the reference, which is the initial model."""
    kl_estimator: KLEstimator = "k3"
    """How that is estimated. A `+` form has k2's gradient, and `full` is exact."""
    entropy_coeff: NonNegativeFloat = 0.0
    """Weight of the entropy bonus."""
    value_learning_rate: NonNegativeFloat = 1e-5
    """The critic's peak learning rate. `ppo.critic.learning_rate` is another spelling."""
    value_clip_ratio: PositiveFloat | None = 0.5
    """How far a value may move towards its return in one step before its gradient stops. Null does not clip."""
    max_staleness: NonNegativeInt = 0
    """Most steps by which the weights that sampled a token may lag the trainer's. Above 0, the engines sample for the
    steps to come while the policy trains."""
    max_logprob_error: PositiveFloat = 0.1
    """The run warns when the sampler's and the trainer's log-probs differ by more than this, on average."""
    advantage: AdvantageConfig = AdvantageConfig()
    resampling: ResamplingConfig = ResamplingConfig()
    loss: PolicyLossConfig = PolicyLossConfig()
    importance_sampling: ImportanceSamplingConfig = ImportanceSamplingConfig()
    kl_reward: KLRewardConfig = KLRewardConfig()
    shaping: ShapingConfig = ShapingConfig()
    dynamic_sampling: DynamicSamplingConfig = DynamicSamplingConfig()
    fire: FireConfig = FireConfig()
    reference: ReferenceConfig = ReferenceConfig()
    env: EnvConfig = EnvConfig()
    val_generation: ValidationSamplingConfig = ValidationSamplingConfig()

    @property
    def samples_per_step(self) -> int:
        return self.num_prompts_per_step * self.num_generations_per_prompt

    @property
    def corrects_for_the_sampler(self) -> bool:
        level = self.importance_sampling.level
        return self.max_staleness > 0 and self.loss.anchor == "old" if level == "auto" else level != "none"

    @property
    def prompts_per_round(self) -> int:
        own = self.dynamic_sampling
        return (own.mode != "none" and own.prompts_per_round) or self.num_prompts_per_step

    @property
    def has_exact_kl(self) -> bool:
        in_reward = self.kl_reward.coeff and self.kl_reward.estimator == "full"
        return bool(in_reward or (self.kl_coeff and self.kl_estimator == "full"))

    @model_validator(mode="after")
    def _updates_divide(self) -> Self:
        self._require_divides(self, "")
        return self

    def _require_divides(self, updates: UpdateConfig, prefix: str) -> None:
        size = updates.global_batch_size or self.samples_per_step
        if self.samples_per_step % size:
            raise ValueError(
                f"{prefix}global_batch_size ({size}) must divide the {self.samples_per_step} samples of a step "
                "(num_prompts_per_step x num_generations_per_prompt)"
            )
        try:
            updates.require_micro_batches_divide(size)
        except ValueError as error:
            raise ValueError(f"{prefix}{error}") from None


class GRPOConfig(RLConfig):
    num_generations_per_prompt: PositiveInt = 8
    """Responses to each prompt. An estimator that compares them takes at least two."""


class CriticConfig(UpdateConfig, ModelConfig):
    model_name: Location | None = Field(None, min_length=1)
    """A language model or a reward model with the policy's vocabulary. Null takes `policy.model_name`."""
    num_epochs_per_step: PositiveInt = 1
    """The critic's passes over one step's samples."""
    cluster: DevicesConfig = DevicesConfig()


class PPOConfig(RLConfig):
    num_generations_per_prompt: PositiveInt = 1
    """Responses to each prompt."""
    critic_warmup: NonNegativeInt = 0
    """First steps in which only the critic is trained."""
    advantage: CriticAdvantageConfig = CriticAdvantageConfig()
    critic: CriticConfig = CriticConfig()

    @model_validator(mode="after")
    def _fits_a_step(self) -> Self:
        self._require_divides(self.critic, "critic.")
        if self.critic.micro_batch_size and self.critic.max_tokens_per_micro_batch:
            raise ValueError("set critic.micro_batch_size or critic.max_tokens_per_micro_batch, not both")
        return self


class TeacherConfig(Section):
    model_name: Location | None = Field(None, min_length=1)
    """The teacher, named as `policy.model_name` is. It needs the policy's vocabulary, and is required."""
    coeff: PositiveFloat = 1.0
    """Weight of the KL divergence from the teacher, beside the advantages of any reward."""
    estimator: Literal["k1", "full"] = "k1"
    """`k1` takes the sampled token's log-ratio from its advantage. `full` adds the exact divergence to the loss."""
    hf_config_overrides: Arguments = Field(default_factory=dict)
    """Changes to the teacher's `config.json`."""
    cluster: DevicesConfig = DevicesConfig()


class OnPolicyValidationConfig(ValidationSamplingConfig):
    temperature: NonNegativeFloat = 1.0
    """Temperature in validation. `val/teacher_kl` estimates the divergence only at `generation.temperature`."""


class DistillConfig(RLConfig):
    num_generations_per_prompt: PositiveInt = 4
    """Responses to each prompt."""
    teacher: TeacherConfig = TeacherConfig()
    env: OptionalRewardEnvConfig = OptionalRewardEnvConfig()
    val_generation: OnPolicyValidationConfig = OnPolicyValidationConfig()
