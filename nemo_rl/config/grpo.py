"""Options of the `grpo` section."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from nemo_rl.config.environment import EnvConfig
from nemo_rl.config.generation import ValidationSamplingConfig
from nemo_rl.config.section import Section
from nemo_rl.config.training import TrainingConfig


class AdvantageConfig(Section):
    name: Literal["grpo"] = "grpo"
    """The estimator. `grpo` standardises each reward within its group."""


class PolicyLossConfig(Section):
    name: Literal["ppo_clip"] = "ppo_clip"
    """The policy loss. `ppo_clip` is PPO's clipped surrogate."""


class GRPOConfig(TrainingConfig):
    learning_rate: NonNegativeFloat = 1e-6
    """The peak learning rate."""
    num_prompts_per_step: PositiveInt = 32
    """Prompts in one step."""
    num_generations_per_prompt: int = Field(8, ge=2)
    """Responses to each prompt. They are compared with each other, so it takes at least two."""
    num_epochs_per_step: PositiveInt = 1
    """Passes over one step's samples."""
    clip_ratio: float = Field(0.2, gt=0, lt=1)
    """How far a token's probability ratio may move from 1 before its gradient stops."""
    kl_coeff: NonNegativeFloat = 0.0
    """Weight of the KL divergence (k3) from the initial model. At 0 no reference model is loaded."""
    entropy_coeff: NonNegativeFloat = 0.0
    """Weight of the entropy bonus."""
    advantage: AdvantageConfig = AdvantageConfig()
    loss: PolicyLossConfig = PolicyLossConfig()
    env: EnvConfig = EnvConfig()
    val_generation: ValidationSamplingConfig = ValidationSamplingConfig()

    @property
    def samples_per_step(self) -> int:
        return self.num_prompts_per_step * self.num_generations_per_prompt

    @model_validator(mode="after")
    def _batches_divide(self) -> Self:
        if self.global_batch_size and self.samples_per_step % self.global_batch_size:
            raise ValueError(
                f"global_batch_size ({self.global_batch_size}) must divide the {self.samples_per_step} samples of a "
                "step (num_prompts_per_step x num_generations_per_prompt)"
            )
        update = self.global_batch_size or self.samples_per_step
        if self.micro_batch_size and update % self.micro_batch_size:
            raise ValueError(
                f"micro_batch_size ({self.micro_batch_size}) must divide the {update} samples of an update "
                "(global_batch_size)"
            )
        return self
