"""Options of the `sft`, `dpo` and `rm` sections."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from nemo_rl.config.section import Section
from nemo_rl.config.training import TrainingConfig


class CustomLossConfig(Section):
    name: str | None = None
    """Your own loss function, as `PATH.py:NAME`. Null is the algorithm's usual loss."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments of your function."""

    @model_validator(mode="after")
    def _has_a_function(self) -> Self:
        if self.kwargs and not self.name:
            raise ValueError("kwargs are for a function of your own, and `name` names none")
        return self


class SFTConfig(TrainingConfig):
    learning_rate: NonNegativeFloat = 1e-4
    """The peak learning rate."""
    loss: CustomLossConfig = CustomLossConfig()
    train_on: Literal["all", "last"] = "all"
    """Which assistant turns of a conversation are trained."""


class DPOConfig(TrainingConfig):
    learning_rate: NonNegativeFloat = 5e-7
    """The peak learning rate."""
    loss: CustomLossConfig = CustomLossConfig()
    beta: PositiveFloat = 0.1
    """The temperature: the higher, the closer the policy stays to the initial model."""
    preference_loss: Literal["dpo", "ipo"] = "dpo"
    """The logistic loss of DPO, or the squared loss of IPO."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of labels that the logistic loss takes to be wrong."""
    preference_loss_weight: NonNegativeFloat = 1.0
    """Weight of the preference loss."""
    preference_average_log_probs: bool | None = None
    """Compare responses by their mean log-prob rather than their sum. Null sums for `dpo` and averages for `ipo`."""
    sft_loss_weight: NonNegativeFloat = 0.0
    """Weight of the chosen response's negative log-likelihood."""
    sft_average_log_probs: bool = False
    """Take that term per token rather than per response."""
    reference_policy_kl_penalty: NonNegativeFloat = 0.0
    """Weight of an extra KL term: the mean of k3 over the chosen response. The DPO temperature is `beta`."""

    @model_validator(mode="after")
    def _is_one_objective(self) -> Self:
        if self.label_smoothing and self.preference_loss == "ipo":
            raise ValueError("label_smoothing belongs to preference_loss=dpo, not to ipo")
        if self.loss.name and (self.label_smoothing or self.preference_loss != "dpo"):
            raise ValueError("loss.name takes the place of preference_loss and label_smoothing, so leave them out")
        if not (self.preference_loss_weight or self.sft_loss_weight):
            raise ValueError("preference_loss_weight and sft_loss_weight are both 0, so there is nothing to learn")
        return self


class RMConfig(TrainingConfig):
    learning_rate: NonNegativeFloat = 1e-5
    """The peak learning rate."""
    loss: CustomLossConfig = CustomLossConfig()
    center_coeff: NonNegativeFloat = 0.0
    """Weight of the square of the sum of a pair's scores, which keeps scores around 0."""
