"""Options of what an RL algorithm optimises: advantages, the policy loss and the KL terms."""

from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.marks import Context, UnusedIf, unused_unless, unused_when
from nemo_rl.config.section import Arguments, Section, is_custom, named_or_custom


class BuiltInEstimator(NamedTuple):
    function: str  # its name in `algorithms/advantages/formulas.py`
    compares_responses: bool = False  # to one prompt, so it needs at least two
    whitens: bool = False  # unless `advantage.whiten` says otherwise


# The estimators and losses are listed here, not beside their formulas, so that a config is checked without torch.
ESTIMATORS = {
    "grpo": BuiltInEstimator("grpo", compares_responses=True),
    "rloo": BuiltInEstimator("rloo", compares_responses=True),
    "reinforce++_baseline": BuiltInEstimator("group_baseline", compares_responses=True, whitens=True),
    "opo": BuiltInEstimator("opo", compares_responses=True),
    "gpg": BuiltInEstimator("gpg", compares_responses=True),
    "gdpo": BuiltInEstimator("gdpo", compares_responses=True, whitens=True),
    "maxrl": BuiltInEstimator("maxrl", compares_responses=True),
    "pass_at_k": BuiltInEstimator("pass_at_k", compares_responses=True),
    "otb": BuiltInEstimator("optimal_token_baseline", compares_responses=True),
    "reinforce++": BuiltInEstimator("reinforce", whitens=True),
    "remax": BuiltInEstimator("remax"),
    "gae": BuiltInEstimator("gae", whitens=True),
    "none": BuiltInEstimator("no_advantage"),
}
GROUP_ESTIMATORS = tuple(name for name, estimator in ESTIMATORS.items() if estimator.compares_responses)

# Each loss, by its function's name in `algorithms/losses/surrogates.py`, with the aggregation that its paper uses.
LOSSES = {
    "ppo_clip": "token_mean",
    "dual_clip": "token_mean",
    "gspo": "sequence_mean",
    "cispo": "token_mean",
    "sapo": "sequence_mean",
    "clip_cov": "token_mean",
    "kl_cov": "token_mean",
    "dppo": "token_mean",
    "gmpo": "sequence_mean",
    "dro": "token_mean",
    "masked_ratio": "token_mean",
    "unclipped": "token_mean",
    "policy_gradient": "token_mean",
}

_DIFFER_BY_THE_RATIO = ("dual_clip", "cispo", "kl_cov", "dppo", "dro", "masked_ratio", "unclipped")

EstimatorName = Annotated[str, named_or_custom(list(ESTIMATORS))]
Aggregation = Literal["auto", "token_mean", "token_sum", "sequence_mean", "sequence_sum", "constant", "prompt_mean"]
KLEstimator = Literal["k1", "k2", "k3", "abs", "k1+", "k2+", "k3+", "abs+", "full"]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def has_no_rewards(run: Context) -> bool:
    """Return whether every response's reward and advantage is 0, as in distillation from a teacher alone."""
    options = run.config.rl
    shaping = options.shaping
    return not (options.env.has_a_reward or options.kl_reward.coeff or shaping.overlong_buffer or shaping.advantage_if)


def _only_teacher_kl(run: Context) -> bool:
    options = run.config.rl
    ignores_rewards = options.advantage.name == "none" and not options.shaping.advantage_if
    if not (has_no_rewards(run) or ignores_rewards):
        return False
    return run.config.distill.teacher.is_exact and not is_custom(options.loss.name)


def _is_one_update(run: Context) -> bool:
    options = run.config.rl
    return run.facts.update_size == options.samples_per_step and options.num_epochs_per_step == 1


def _ratio_is_always_one(run: Context) -> bool:
    return _is_one_update(run) and run.config.rl.loss.anchor == "old"


def _has_no_penalty(run: Context) -> bool:
    has_an_exact_teacher = run.config.algorithm == "distill" and run.config.distill.teacher.is_exact
    return not (run.config.rl.kl_coeff or run.config.rl.entropy_coeff or has_an_exact_teacher)


def leaves_out(reads: frozenset[str] | None, name: str) -> bool:
    """Return whether a formula is known not to take the option of this name."""
    return reads is not None and name not in reads


ONLY_TEACHER_KL = UnusedIf(
    "no reward is learned from, so the full KL to the teacher is the whole loss", _only_teacher_kl
)
ONE_UPDATE = UnusedIf("there is one update per step, so the old policy is the current one", _is_one_update)
RATIO_IS_ONE = UnusedIf(
    "there is one update per step, so the ratio is always 1 (a smaller global_batch_size gives several)",
    _ratio_is_always_one,
)
_NOT_THIS_ESTIMATOR = UnusedIf(
    "the estimator in {section}.name does not take it", lambda run: leaves_out(run.facts.estimator_reads, run.name)
)
_NOT_WHITENED = UnusedIf("the advantages are not whitened", lambda run: not run.section.whitens)
_NO_PENALTY = UnusedIf("the loss has no KL or entropy term", _has_no_penalty)
_NO_CONSTANT = UnusedIf("{section}.aggregation is not constant", lambda run: not run.section.divides_by_a_constant)
_NOT_THIS_LOSS = UnusedIf(
    "the loss in {section}.name does not take it", lambda run: leaves_out(run.facts.loss_reads, run.name)
)
_SAME_AS_PPO_CLIP = UnusedIf(
    "there is one update per step, and at a ratio of 1 this loss is the same as ppo_clip",
    lambda run: _ratio_is_always_one(run) and run.section.name in _DIFFER_BY_THE_RATIO,
)
_KL_COV_IS_ZERO = UnusedIf(
    "there is one update per step and the loss is kl_cov, whose penalty is then always 0",
    lambda run: _ratio_is_always_one(run) and run.section.name == "kl_cov",
)


class AdvantageConfig(Section):
    """How rewards become advantages."""

    name: EstimatorName = Field(
        "grpo",
        description=f"The advantage estimator: {_listed(name for name in ESTIMATORS if name != 'gae')}, "
        "or your own as `PATH.py:NAME`.",
    )
    kwargs: Annotated[Arguments, _NOT_THIS_ESTIMATOR] = Field(default_factory=dict)
    """Keyword arguments for your own estimator."""
    normalize: Annotated[bool, _NOT_THIS_ESTIMATOR] = True
    """In `grpo`, `gdpo` and `pass_at_k`, divide by the standard deviation of the group's rewards. False gives
    Dr. GRPO."""
    leave_one_out: Annotated[bool, _NOT_THIS_ESTIMATOR] = False
    """In `grpo` and `gdpo`, take the mean and the standard deviation over the group's other responses only."""
    parts: Annotated[dict[str, float] | list[float], _NOT_THIS_ESTIMATOR] = Field(default_factory=dict)
    """The rewards that `gdpo` compares one by one, with their weights. Each is the NAME of a reward that is logged as
    `reward/NAME`. Empty takes those of `env.rewards`, or else all the components of NeMo Gym's reward. A list weights
    those components in the order of their names."""
    gamma: Annotated[float, _NOT_THIS_ESTIMATOR] = Field(1.0, ge=0, le=1)
    """The discount factor from one token to the next, in `gae` and `reinforce++`."""
    lam: Annotated[float, _NOT_THIS_ESTIMATOR] = Field(1.0, ge=0, le=1)
    """GAE's lambda. At 1, an advantage is the return minus the value. Lower values rely more on the critic."""
    lam_by_length: Annotated[PositiveFloat | None, _NOT_THIS_ESTIMATOR] = None
    """Instead of `lam`, give each response the lambda 1 - 1 / (this x its length)."""
    return_lam: Annotated[float | None, _NOT_THIS_ESTIMATOR] = Field(None, ge=0, le=1)
    """A separate lambda for the returns that the critic learns. Null uses the lambda of the advantages."""
    whiten: bool | None = None
    """Standardise the advantages over all tokens of a step. Null does so in `gae`, `gdpo` and both forms of
    `reinforce++`."""
    whiten_over: Annotated[Literal["tokens", "episodes"], _NOT_WHITENED] = "tokens"
    """What counts once in that mean and deviation: each token, or each episode's mean advantage."""
    min: float | None = Field(None, lt=0)
    """Clip advantages from below at this value, after whitening."""
    max: PositiveFloat | None = None
    """Clip advantages from above at this value, after whitening."""

    @property
    def whitens(self) -> bool:
        if self.whiten is None:
            return self.name in ESTIMATORS and ESTIMATORS[self.name].whitens
        return self.whiten

    @model_validator(mode="after")
    def _has_one_lambda(self) -> Self:
        if self.lam_by_length and self.lam != 1:
            raise ValueError("set lam or lam_by_length, not both")
        return self


class CriticAdvantageConfig(AdvantageConfig):
    """How rewards and the critic's values become advantages."""

    name: EstimatorName = "gae"
    """The advantage estimator: `gae`, or your own as `PATH.py:NAME`."""
    whiten: bool | None = True
    """Standardise the advantages over all tokens of a step."""


class ResamplingConfig(Section):
    """Resampling of a step's samples by their rewards, as in PF-PPO."""

    method: Literal["none", "pow", "max_min", "max_random"] = "none"
    """Resample a step's samples with replacement, as in PF-PPO: weighted by the size of their rewards (`pow`), from
    only the best and the worst (`max_min`), or with the best four times as likely (`max_random`)."""
    power: Annotated[PositiveFloat, unused_unless("method", "pow")] = 2.0
    """The exponent of `pow`."""


class PolicyLossConfig(Section):
    """The policy loss, and how it is averaged over tokens."""

    name: Annotated[str, named_or_custom(list(LOSSES)), _SAME_AS_PPO_CLIP, ONLY_TEACHER_KL] = Field(
        "ppo_clip", description=f"The policy loss: {_listed(LOSSES)}, or your own as `PATH.py:NAME`."
    )
    kwargs: Annotated[Arguments, _NOT_THIS_LOSS, ONLY_TEACHER_KL] = Field(default_factory=dict)
    """Keyword arguments for your own loss."""
    aggregation: Aggregation = "auto"
    """How the per-token losses are reduced to one number. `auto` is `sequence_mean` in `gspo`, `gmpo` and `sapo`,
    and `token_mean` otherwise."""
    penalty_aggregation: Annotated[Aggregation, _NO_PENALTY] = "auto"
    """How the KL and entropy terms and an exact divergence from a teacher are reduced. `auto` follows `aggregation`."""
    normalizer: Annotated[PositiveFloat | None, _NO_CONSTANT] = None
    """The length that the `constant` aggregation divides each response's sum by. Null uses
    `generation.max_new_tokens`."""
    anchor: Annotated[Literal["old", "sampler"], unused_when("name", "policy_gradient"), ONLY_TEACHER_KL] = "old"
    """The denominator of a token's probability ratio: the trainer's probability before the step's updates (`old`), or
    the sampler's."""
    clip_low: Annotated[float | None, _NOT_THIS_LOSS, ONLY_TEACHER_KL, RATIO_IS_ONE] = Field(None, gt=0, le=1)
    """How far a ratio may fall below 1 before it is clipped. Null uses `clip_ratio`."""
    clip_high: Annotated[PositiveFloat | None, _NOT_THIS_LOSS, ONLY_TEACHER_KL, RATIO_IS_ONE] = None
    """How far a ratio may rise above 1 before it is clipped. Null uses `clip_ratio`."""
    dual_clip_ratio: Annotated[float, _NOT_THIS_LOSS, ONLY_TEACHER_KL, RATIO_IS_ONE] = Field(3.0, gt=1)
    """In `dual_clip`, the ratio past which a token with a negative advantage has no gradient."""
    min_ratio: Annotated[float, _NOT_THIS_LOSS, ONLY_TEACHER_KL, RATIO_IS_ONE] = Field(0.0, ge=0, le=1)
    """The lower bound of the importance weight in `cispo` and `masked_ratio`."""
    max_ratio: Annotated[float, _NOT_THIS_LOSS, ONLY_TEACHER_KL, RATIO_IS_ONE] = Field(5.0, ge=1)
    """The upper bound of the importance weight in `cispo` and `masked_ratio`."""
    divergence: Annotated[Literal["tv", "kl"], _NOT_THIS_LOSS, ONLY_TEACHER_KL, RATIO_IS_ONE] = "tv"
    """What `clip_low` and `clip_high` bound in `dppo`: the change in a token's probability, or its binary KL."""
    ratio_cap: Annotated[float | None, _NOT_THIS_LOSS, ONLY_TEACHER_KL, RATIO_IS_ONE] = Field(None, gt=1)
    """In `dppo`, the most that a token's ratio can weight its gradient by. Null sets no limit."""
    dro_beta: Annotated[PositiveFloat, _NOT_THIS_LOSS, ONLY_TEACHER_KL, RATIO_IS_ONE] = 0.05
    """The weight of `dro`'s penalty on the squared log-ratio."""
    tau_pos: Annotated[PositiveFloat, _NOT_THIS_LOSS, ONLY_TEACHER_KL, RATIO_IS_ONE] = 1.0
    """The steepness of `sapo`'s gate where the advantage is positive."""
    tau_neg: Annotated[PositiveFloat, _NOT_THIS_LOSS, ONLY_TEACHER_KL, RATIO_IS_ONE] = 1.05
    """The steepness of `sapo`'s gate where the advantage is negative or 0."""
    cov_fraction: Annotated[float, _NOT_THIS_LOSS, ONLY_TEACHER_KL, _KL_COV_IS_ZERO] = Field(0.0002, gt=0, le=1)
    """The fraction of an update's tokens that `clip_cov` and `kl_cov` select. They select at least one."""
    cov_min: Annotated[float, _NOT_THIS_LOSS, ONLY_TEACHER_KL] = 1.0
    """`clip_cov` selects among the tokens whose covariance is above this."""
    cov_max: Annotated[float, _NOT_THIS_LOSS, ONLY_TEACHER_KL] = 5.0
    """`clip_cov` selects among the tokens whose covariance is below this."""
    cov_kl_coeff: Annotated[PositiveFloat, _NOT_THIS_LOSS, ONLY_TEACHER_KL, _KL_COV_IS_ZERO] = 0.1
    """The weight of `kl_cov`'s penalty."""

    @property
    def divides_by_a_constant(self) -> bool:
        return "constant" in (self.aggregation, self.penalty_aggregation)

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.cov_min >= self.cov_max:
            raise ValueError(f"cov_min ({self.cov_min:g}) must be below cov_max ({self.cov_max:g})")
        return self


class KLRewardConfig(Section):
    """A KL penalty that is subtracted from the rewards, and not added to the loss."""

    coeff: NonNegativeFloat = 0.0
    """Subtract this times the KL divergence from the reference model from each token's reward."""
    estimator: Literal["k1", "k2", "k3", "abs", "full"] = "k1"
    """How that KL divergence is estimated."""
    target: PositiveFloat | None = None
    """Adapt `coeff` so that the mean KL divergence per token approaches this. Null keeps `coeff` fixed."""
    horizon: Annotated[PositiveInt, unused_when("target", None)] = 10_000
    """The number of samples over which an adaptive coefficient changes by at most about a fifth."""

    @model_validator(mode="after")
    def _has_a_start(self) -> Self:
        if self.target and not self.coeff:
            raise ValueError("target needs a coeff above 0 to start from")
        return self
