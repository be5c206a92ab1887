"""Options of the corrections for a sampler whose probabilities differ from the trainer's."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from nemo_rl.config.marks import UnusedIf
from nemo_rl.config.objective import ONE_UPDATE
from nemo_rl.config.section import Section

Bounds = tuple[NonNegativeFloat, PositiveFloat]
KLStatistic = Literal["token_k2", "token_k3", "sum_k2", "sum_k3", "mean_k2", "mean_k3", "max_k2", "max_k3"]

_RATIOS = ("token_ratio", "every_token_ratio", "sequence_ratio", "geometric_ratio")
_NO_CORRECTION = UnusedIf(
    "importance sampling is off ({section}.level)", lambda run: not run.config.rl.corrects_for_the_sampler
)
_NO_REJECTION = UnusedIf("no bound for rejection is set", lambda run: not run.section.is_on)


class ImportanceSamplingConfig(Section):
    """Weights that turn the sampler's samples into the trainer's."""

    level: Literal["auto", "token", "sequence", "none"] = "auto"
    """Weight the policy loss by the ratio of the trainer's probability to the sampler's, for each token or for the
    whole response. `auto` is `token` if `max_staleness` is above 0 and `loss.anchor` is `old`, and `none` otherwise."""
    mode: Annotated[Literal["clip", "mask"], _NO_CORRECTION] = "clip"
    """A weight outside the bounds becomes the bound (`clip`) or 0 (`mask`)."""
    max: Annotated[float, _NO_CORRECTION] = Field(2.0, ge=1)
    """The upper bound of the importance weights."""
    min: Annotated[float, _NO_CORRECTION] = Field(0.0, ge=0, le=1)
    """The lower bound of the importance weights."""
    numerator: Annotated[Literal["old", "current"], _NO_CORRECTION, ONE_UPDATE] = "old"
    """The trainer's probability in that ratio: the one before the step's updates, or the one in this update."""
    normalize: Annotated[bool, _NO_CORRECTION] = False
    """Divide the bounded weights by their mean over the step, or with `numerator: current` over the update."""


class RejectionConfig(Section):
    """Rejection sampling. A token's ratio is the trainer's probability of it over the sampler's."""

    token_ratio: Bounds | None = None
    """Reject a token whose ratio is outside these bounds, such as `[0.5, 2]`."""
    every_token_ratio: Bounds | None = None
    """Reject a response if the ratio of any of its tokens is outside these bounds."""
    sequence_ratio: Bounds | None = None
    """Reject a response if the product of its ratios is outside these bounds."""
    geometric_ratio: Bounds | None = None
    """Reject a response if the geometric mean of its ratios is outside these bounds, such as `[0.99, 1.01]`."""
    max_error: float | None = Field(None, gt=1)
    """Reject a response if the mean of max(ratio, 1 / ratio) over its tokens is above this."""
    max_kl: dict[KLStatistic, PositiveFloat] = Field(default_factory=dict)
    """Limits on the `k2` or `k3` estimate of KL(sampler || trainer), such as `{mean_k3: 0.01}`. `token_` rejects a
    token, and `sum_`, `mean_` and `max_` reject a response."""
    numerator: Annotated[Literal["old", "current"], _NO_REJECTION, ONE_UPDATE] = "old"
    """The trainer's probability in the ratio: the one before the step's updates, or the one in this update."""
    drops: Annotated[Literal["policy_loss", "loss", "batch"], _NO_REJECTION] = "policy_loss"
    """What a rejected token is left out of: the `policy_loss`, the whole `loss` with its KL and entropy terms, or the
    `batch`, so that the aggregation does not count it either."""

    @property
    def is_on(self) -> bool:
        return bool(self.max_error or self.max_kl or any(getattr(self, name) for name in _RATIOS))

    @model_validator(mode="after")
    def _accepts_agreement(self) -> Self:
        for name in _RATIOS:
            bounds = getattr(self, name)
            if bounds and not bounds[0] < 1 < bounds[1]:
                raise ValueError(f"{name} needs a bound below 1 and then one above 1, such as [0.5, 2]")
        return self
