"""Options of what an RL algorithm optimises: advantages, the policy loss and the KL terms."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.section import Arguments, Section, named_or_custom

# These compare the responses to one prompt.
GROUP_ESTIMATORS = ("grpo", "rloo", "reinforce++_baseline", "opo", "gpg")
ESTIMATORS = (*GROUP_ESTIMATORS, "reinforce++", "remax", "gae")
LOSSES = ("ppo_clip", "dual_clip", "gspo", "cispo", "sapo", "clip_cov", "kl_cov", "dppo", "policy_gradient")

EstimatorName = Annotated[str, named_or_custom(ESTIMATORS)]
Aggregation = Literal["auto", "token_mean", "sequence_mean", "sequence_sum", "constant", "prompt_mean"]
KLEstimator = Literal["k1", "k2", "k3", "abs", "k1+", "k2+", "k3+", "abs+", "full"]


class AdvantageConfig(Section):
    name: EstimatorName = "grpo"
    """`grpo`, `rloo`, `reinforce++`, `reinforce++_baseline`, `remax`, `opo`, `gpg`, or yours as `PATH.py:NAME`."""
    kwargs: Arguments = Field(default_factory=dict)
    """The options of your own estimator."""
    normalize: bool = True
    """`grpo` divides by the group's deviation. Without that it is Dr. GRPO's."""
    leave_one_out: bool = False
    """`grpo` takes the mean and the deviation of the group's other responses."""
    gamma: float = Field(1.0, ge=0, le=1)
    """The discount from one token to the next, in `gae` and `reinforce++`."""
    lam: float = Field(1.0, ge=0, le=1)
    """At 1 an advantage of `gae` is the return less the value. Lower, it leans on the critic's later values."""
    lam_by_length: PositiveFloat | None = None
    """In place of `lam`, give a response 1 - 1 / (this x its length)."""
    return_lam: float | None = Field(None, ge=0, le=1)
    """Another lambda for the returns that the critic learns. Null is that of the advantages."""
    whiten: bool | None = None
    """Standardise the advantages over a step's tokens. Null does in `gae` and both forms of `reinforce++`."""
    min: float | None = Field(None, lt=0)
    """Then raise lower advantages to this."""
    max: PositiveFloat | None = None
    """And lower higher ones to this."""

    @model_validator(mode="after")
    def _has_one_lambda(self) -> Self:
        if self.lam_by_length and self.lam != 1:
            raise ValueError("set lam or lam_by_length, not both")
        return self


class CriticAdvantageConfig(AdvantageConfig):
    name: EstimatorName = "gae"
    """`gae`, or your own as `PATH.py:NAME`."""
    whiten: bool | None = True
    """Standardise the advantages over a step's tokens."""


class ResamplingConfig(Section):
    method: Literal["none", "pow", "max_min", "max_random"] = "none"
    """PF-PPO: draw a step's samples anew, with replacement, by the size of their rewards (`pow`), from the best and
    the worst alone (`max_min`), or the best four times as often (`max_random`)."""
    power: PositiveFloat = 2.0
    """The exponent of `pow`."""


class PolicyLossConfig(Section):
    name: Annotated[str, named_or_custom(LOSSES)] = "ppo_clip"
    """`ppo_clip`, `dual_clip`, `gspo`, `cispo`, `sapo`, `clip_cov`, `kl_cov`, `dppo`, `policy_gradient`, or yours as
    `PATH.py:NAME`."""
    kwargs: Arguments = Field(default_factory=dict)
    """The options of your own loss."""
    aggregation: Aggregation = "auto"
    """How the tokens' terms become one number. `auto` is `sequence_mean` in `gspo` and `sapo`, else `token_mean`."""
    normalizer: PositiveFloat | None = None
    """The length that `constant` divides each response's sum by. Null is `generation.max_new_tokens`."""
    anchor: Literal["old", "sampler"] = "old"
    """What a token's ratio compares with: the trainer's log-prob before the step's updates, or the sampler's."""
    clip_low: float | None = Field(None, gt=0, le=1)
    """How far a ratio may fall below 1 before its gradient stops. Null is `clip_ratio`."""
    clip_high: PositiveFloat | None = None
    """How far it may rise above 1. Null is `clip_ratio`."""
    dual_clip_ratio: float = Field(3.0, gt=1)
    """In `dual_clip`, the ratio past which a token with a negative advantage has no gradient."""
    min_ratio: float = Field(0.0, ge=0, le=1)
    """The lower bound of `cispo`'s weight."""
    max_ratio: float = Field(5.0, ge=1)
    """Its upper bound."""
    divergence: Literal["tv", "kl"] = "tv"
    """What `clip_low` and `clip_high` bound in `dppo`: the change in a token's probability, or its binary KL."""
    tau_pos: PositiveFloat = 1.0
    """The steepness of `sapo`'s gate where the advantage is positive."""
    tau_neg: PositiveFloat = 1.05
    """Its steepness elsewhere."""
    cov_fraction: float = Field(0.0002, gt=0, le=1)
    """The share of an update's tokens that `clip_cov` and `kl_cov` choose; at least one token."""
    cov_min: float = 1.0
    """`clip_cov` draws from the tokens whose covariance is above this."""
    cov_max: float = 5.0
    """And below this."""
    cov_kl_coeff: PositiveFloat = 0.1
    """The weight of `kl_cov`'s penalty."""

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.cov_min >= self.cov_max:
            raise ValueError(f"cov_min ({self.cov_min:g}) must be below cov_max ({self.cov_max:g})")
        return self


class ImportanceSamplingConfig(Section):
    level: Literal["auto", "token", "sequence", "none"] = "auto"
    """Weigh the policy term by the trainer's probability over the sampler's, of each token or of the whole response.
    `auto` is `token` where `max_staleness` is above 0 and `loss.anchor` is `old`, and else `none`."""
    mode: Literal["clip", "mask"] = "clip"
    """A weight outside the bounds becomes the bound (`clip`) or 0 (`mask`)."""
    max: float = Field(2.0, ge=1)
    """The weights' upper bound."""
    min: float = Field(0.0, ge=0, le=1)
    """Their lower bound."""


class KLRewardConfig(Section):
    coeff: NonNegativeFloat = 0.0
    """Each token's reward loses this times its KL divergence from the reference."""
    estimator: Literal["k1", "k2", "k3", "abs", "full"] = "k1"
    """How that is estimated."""
    target: PositiveFloat | None = None
    """Adapt the coefficient so that the mean divergence per token nears this. Null keeps it fixed."""
    horizon: PositiveInt = 10_000
    """Samples over which an adaptive coefficient changes by about a fifth, at most."""

    @model_validator(mode="after")
    def _has_a_start(self) -> Self:
        if self.target and not self.coeff:
            raise ValueError("target needs a coeff above 0 to start from")
        return self
