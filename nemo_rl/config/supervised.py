"""Options of the `sft`, `dpo` and `rm` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from nemo_rl.config.marks import COMMON, unused_when
from nemo_rl.config.section import Section
from nemo_rl.config.training import TrainingConfig


class CustomLossConfig(Section):
    """A loss function of your own, in place of the algorithm's."""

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
    """Supervised fine-tuning on conversations or plain text."""

    learning_rate: Annotated[NonNegativeFloat, COMMON] = 1e-4
    """The peak learning rate."""
    loss: CustomLossConfig = CustomLossConfig()
    train_on: Literal["all", "last"] = "all"
    """Which assistant turns of a conversation are trained."""


class DPOConfig(TrainingConfig):
    """Direct preference optimisation on pairs of a chosen and a rejected response."""

    learning_rate: Annotated[NonNegativeFloat, COMMON] = 5e-7
    """The peak learning rate."""
    loss: CustomLossConfig = CustomLossConfig()
    beta: Annotated[PositiveFloat, COMMON] = 0.1
    """DPO's beta. The higher it is, the closer the policy stays to the initial model."""
    preference_loss: Literal["dpo", "ipo"] = "dpo"
    """The logistic loss of DPO, or the squared loss of IPO."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The fraction of preference labels that the DPO loss assumes to be wrong."""
    preference_loss_weight: NonNegativeFloat = 1.0
    """The weight of the preference loss."""
    preference_average_log_probs: bool | None = None
    """Compare responses by their mean log-prob rather than their sum. Null sums for `dpo` and averages for `ipo`."""
    sft_loss_weight: NonNegativeFloat = 0.0
    """The weight of an SFT loss on the chosen response."""
    sft_average_log_probs: Annotated[bool, unused_when("sft_loss_weight", 0)] = False
    """Average that SFT loss over a response's tokens, instead of summing it. The logged `sft_loss` follows this even at
    weight 0."""
    reference_policy_kl_penalty: NonNegativeFloat = 0.0
    """The weight of an extra KL term, which is the mean of k3 over the chosen response. For DPO's own beta, set
    `beta`."""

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
    """Training of a reward model on pairs of a chosen and a rejected response."""

    learning_rate: Annotated[NonNegativeFloat, COMMON] = 1e-5
    """The peak learning rate."""
    loss: CustomLossConfig = CustomLossConfig()
    center_coeff: NonNegativeFloat = 0.0
    """The weight of a penalty on the squared sum of a pair's two scores, which keeps scores centred on 0."""
