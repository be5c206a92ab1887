"""Options of the `sft`, `dpo`, `kto` and `rm` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from nemo_rl.config.conditions import NO_TEACHER
from nemo_rl.config.marks import COMMON, UnusedIf, unused_unless, unused_when
from nemo_rl.config.section import Section
from nemo_rl.config.teacher import FixedDataTeacherConfig
from nemo_rl.config.training import TrainingConfig

_REFERENCE_FREE = UnusedIf(
    "{section}.preference_loss is simpo, cpo or orpo",
    lambda run: run.section.preference_loss in ("simpo", "cpo", "orpo"),
)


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
    train_on: Literal["all", "last", "every_token"] = "all"
    """Which assistant turns of a conversation are trained. `every_token` trains what the user and the system wrote too,
    as TRL does by default. A prompt with a response of its own is never trained."""
    batch_unit: Literal["rows", "packs"] = "rows"
    """What `global_batch_size` counts. A pack is whole rows that together fill the limit on a row's tokens, as with
    TRL's `packing`, so every update has about equally many tokens."""
    teacher: Annotated[FixedDataTeacherConfig, NO_TEACHER] = FixedDataTeacherConfig()

    @model_validator(mode="after")
    def _is_one_objective(self) -> Self:
        if self.loss.name and self.teacher.is_set:
            raise ValueError("loss.name and teacher each take the place of SFT's loss, so set only one of them")
        if self.train_on == "every_token" and self.teacher.hint:
            raise ValueError("teacher.hint changes the user's message, so train_on=every_token cannot train it")
        return self


class DPOConfig(TrainingConfig):
    """DPO and the other losses on pairs of a chosen and a rejected response."""

    learning_rate: Annotated[NonNegativeFloat, COMMON] = 5e-7
    """The peak learning rate."""
    loss: CustomLossConfig = CustomLossConfig()
    beta: Annotated[PositiveFloat, COMMON] = 0.1
    """In DPO, the higher it is, the closer the policy stays to the initial model. In SimPO and CPO it scales the
    rewards, and in ORPO it is the weight of the odds ratio's term."""
    preference_loss: Annotated[Literal["dpo", "ipo", "simpo", "cpo", "orpo"], COMMON] = "dpo"
    """The logistic loss of DPO, the squared loss of IPO, or SimPO, CPO or ORPO, which need no reference model."""
    simpo_gamma: Annotated[NonNegativeFloat, unused_unless("preference_loss", "simpo")] = 0.5
    """The margin by which SimPO wants the chosen response's reward to lead."""
    orpo_prompt_loss: Annotated[bool, unused_unless("preference_loss", "orpo")] = True
    """ORPO's SFT term covers the prompt too, as in TRL. False limits it to the chosen response."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The fraction of preference labels that DPO, SimPO or CPO assumes to be wrong."""
    preference_loss_weight: Annotated[NonNegativeFloat, _REFERENCE_FREE] = 1.0
    """The weight of the preference loss."""
    preference_average_log_probs: Annotated[bool | None, _REFERENCE_FREE] = None
    """Compare responses by their mean log-prob rather than their sum. Null sums for `dpo` and averages for `ipo`."""
    sft_loss_weight: Annotated[NonNegativeFloat, unused_when("preference_loss", "orpo")] = 0.0
    """The weight of an SFT loss on the chosen response. CPO's paper has 1."""
    sft_average_log_probs: Annotated[bool, _REFERENCE_FREE, unused_when("sft_loss_weight", 0)] = False
    """Average that SFT loss over a response's tokens, instead of summing it. The logged `sft_loss` follows this even at
    weight 0."""
    reference_policy_kl_penalty: Annotated[NonNegativeFloat, _REFERENCE_FREE] = 0.0
    """The weight of an extra KL term, which is the mean of k3 over the chosen response. For DPO's own beta, set
    `beta`."""

    @model_validator(mode="after")
    def _is_one_objective(self) -> Self:
        if self.label_smoothing and self.preference_loss in ("ipo", "orpo"):
            raise ValueError(
                f"label_smoothing belongs to preference_loss=dpo, simpo or cpo, not to {self.preference_loss}"
            )
        if self.loss.name and (self.label_smoothing or self.preference_loss != "dpo"):
            raise ValueError("loss.name takes the place of preference_loss and label_smoothing, so leave them out")
        if not (self.preference_loss_weight or self.sft_loss_weight):
            raise ValueError("preference_loss_weight and sft_loss_weight are both 0, so there is nothing to learn")
        return self


class KTOConfig(TrainingConfig):
    """KTO, on responses that are each marked good or bad."""

    learning_rate: Annotated[NonNegativeFloat, COMMON] = 1e-6
    """The peak learning rate."""
    beta: Annotated[PositiveFloat, COMMON] = 0.1
    """The higher it is, the closer the policy stays to the initial model."""
    desirable_weight: NonNegativeFloat = 1.0
    """The weight of a good response's loss. Raise it if the good ones are the fewer."""
    undesirable_weight: NonNegativeFloat = 1.0
    """The weight of a bad response's loss. Raise it if the bad ones are the fewer."""

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if not (self.desirable_weight or self.undesirable_weight):
            raise ValueError("desirable_weight and undesirable_weight are both 0, so there is nothing to learn")
        return self


class RMConfig(TrainingConfig):
    """Training of a reward model on pairs of a chosen and a rejected response."""

    learning_rate: Annotated[NonNegativeFloat, COMMON] = 1e-5
    """The peak learning rate."""
    loss: CustomLossConfig = CustomLossConfig()
    center_coeff: NonNegativeFloat = 0.0
    """The weight of a penalty on the squared sum of a pair's two scores, which keeps scores centred on 0."""
