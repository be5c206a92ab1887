"""Options of the `grpo` and `ppo` sections."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.cluster import DevicesConfig
from nemo_rl.config.environment import EnvConfig
from nemo_rl.config.generation import ValidationSamplingConfig
from nemo_rl.config.policy import ModelConfig
from nemo_rl.config.section import Location, Section
from nemo_rl.config.training import TrainingConfig, UpdateConfig


class PolicyLossConfig(Section):
    name: Literal["ppo_clip"] = "ppo_clip"
    """The policy loss. `ppo_clip` is PPO's clipped surrogate."""


class ImportanceSamplingConfig(Section):
    level: Literal["auto", "token", "sequence", "none"] = "auto"
    """Weigh the policy term by the trainer's probability over the sampler's, of each token or of the whole response.
    `auto` is `token` where `max_staleness` is above 0, and else `none`."""
    mode: Literal["clip", "mask"] = "clip"
    """A weight outside the bounds becomes the bound (`clip`) or 0 (`mask`)."""
    max: float = Field(2.0, ge=1)
    """The weights' upper bound."""
    min: float = Field(0.0, ge=0, le=1)
    """Their lower bound."""


class ReferenceConfig(Section):
    cluster: DevicesConfig = DevicesConfig()


class RLConfig(TrainingConfig):
    learning_rate: NonNegativeFloat = 1e-6
    """The peak learning rate."""
    num_prompts_per_step: PositiveInt = 32
    """Prompts in one step."""
    num_generations_per_prompt: int
    num_epochs_per_step: PositiveInt = 1
    """Passes over one step's samples."""
    clip_ratio: float = Field(0.2, gt=0, lt=1)
    """How far a token's probability ratio may move from 1 before its gradient stops."""
    kl_coeff: NonNegativeFloat = 0.0
    """Weight in the loss of the KL divergence (k3) from the initial model."""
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
    importance_sampling: ImportanceSamplingConfig = ImportanceSamplingConfig()
    loss: PolicyLossConfig = PolicyLossConfig()
    reference: ReferenceConfig = ReferenceConfig()
    env: EnvConfig = EnvConfig()
    val_generation: ValidationSamplingConfig = ValidationSamplingConfig()

    @property
    def samples_per_step(self) -> int:
        return self.num_prompts_per_step * self.num_generations_per_prompt

    @property
    def corrects_for_the_sampler(self) -> bool:
        level = self.importance_sampling.level
        return self.max_staleness > 0 if level == "auto" else level != "none"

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


class GroupAdvantageConfig(Section):
    name: Literal["grpo"] = "grpo"
    """The estimator. `grpo` standardises each reward within its group."""


class GRPOConfig(RLConfig):
    num_generations_per_prompt: int = Field(8, ge=2)
    """Responses to each prompt. They are compared with each other, so it takes at least two."""
    advantage: GroupAdvantageConfig = GroupAdvantageConfig()


class GAEConfig(Section):
    name: Literal["gae"] = "gae"
    """The estimator: generalised advantage estimation."""
    gamma: float = Field(1.0, ge=0, le=1)
    """The discount from one token to the next."""
    lam: float = Field(1.0, ge=0, le=1)
    """At 1 an advantage is the return less the value. Lower, it leans on the critic's later values."""
    whiten: bool = True
    """Standardise the advantages over a step's tokens."""


class KLRewardConfig(Section):
    coeff: NonNegativeFloat = 0.0
    """Each token's reward loses this times its log-ratio (k1) to the initial model."""
    target: PositiveFloat | None = None
    """Adapt the coefficient so that the mean log-ratio per token nears this. Null keeps it fixed."""
    horizon: PositiveInt = 10_000
    """Samples over which an adaptive coefficient changes by about a fifth, at most."""

    @model_validator(mode="after")
    def _has_a_start(self) -> Self:
        if self.target and not self.coeff:
            raise ValueError("target needs a coeff above 0 to start from")
        return self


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
    advantage: GAEConfig = GAEConfig()
    kl_reward: KLRewardConfig = KLRewardConfig()
    critic: CriticConfig = CriticConfig()

    @model_validator(mode="after")
    def _fits_a_step(self) -> Self:
        self._require_divides(self.critic, "critic.")
        if self.critic.micro_batch_size and self.critic.max_tokens_per_micro_batch:
            raise ValueError("set critic.micro_batch_size or critic.max_tokens_per_micro_batch, not both")
        if self.kl_reward.target and self.kl_reward.horizon < self.samples_per_step:
            raise ValueError(f"kl_reward.horizon must be at least a step's {self.samples_per_step} samples")
        return self
