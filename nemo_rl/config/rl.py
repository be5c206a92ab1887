"""Options of the `grpo`, `ppo` and `distill` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.cluster import DevicesConfig
from nemo_rl.config.conditions import NO_REFERENCE, NO_VALIDATION
from nemo_rl.config.correction import ImportanceSamplingConfig, RejectionConfig
from nemo_rl.config.environment import EnvConfig, OptionalRewardEnvConfig
from nemo_rl.config.generation import ValidationSamplingConfig
from nemo_rl.config.marks import COMMON, SAME_RESULT, Context, OnlyIn, UnusedIf, unused_when
from nemo_rl.config.objective import (
    ONLY_TEACHER_KL,
    RATIO_IS_ONE,
    AdvantageConfig,
    CriticAdvantageConfig,
    KLEstimator,
    KLRewardConfig,
    PolicyLossConfig,
    ResamplingConfig,
    has_no_rewards,
    leaves_out,
)
from nemo_rl.config.policy import ModelConfig
from nemo_rl.config.rollouts import DynamicSamplingConfig, FireConfig, ShapingConfig
from nemo_rl.config.section import Location, Section, is_custom
from nemo_rl.config.teacher import OnPolicyTeacherConfig
from nemo_rl.config.training import TrainingConfig, UpdateConfig


def _critic_takes_whole_steps(run: Context) -> bool:
    critic = run.config.ppo.critic
    return critic.num_epochs_per_step == 1 and critic.global_batch_size in (None, run.section.samples_per_step)


def _updates_take_whole_steps(run: Context) -> bool:
    if run.config.algorithm == "ppo" and not _critic_takes_whole_steps(run):
        return False
    return bool(run.facts.update_size == run.section.samples_per_step)


def _ends_before_a_refresh(run: Context) -> bool:
    period = run.facts.steps_per_epoch if run.section.refresh == "epoch" else run.section.refresh
    if period is None or run.facts.total_steps is None:
        return False
    return bool(period >= run.facts.total_steps)


_PPO_ONLY = OnlyIn(("ppo",), "the algorithm has no critic")
_ONE_CRITIC_UPDATE = UnusedIf("the critic makes one update per step, so no value is clipped", _critic_takes_whole_steps)
_ONE_MINIBATCH = UnusedIf("each update takes the whole step", _updates_take_whole_steps)
_NO_REFRESH_IN_TIME = UnusedIf("the run ends before the first refresh", _ends_before_a_refresh)
_LOSS_DOES_NOT_CLIP = UnusedIf(
    "the loss in {section}.loss.name does not take it", lambda run: leaves_out(run.facts.loss_reads, "clip_low")
)
_BOTH_BOUNDS_SET = UnusedIf(
    "loss.clip_low and loss.clip_high are both set",
    lambda run: run.section.loss.clip_low and run.section.loss.clip_high,
)
_LOGPROBS_NOT_COMPARABLE = UnusedIf(
    "a penalty or the like changes the sampler's distribution, so train/logprob_error is not logged",
    lambda run: run.config.generation.unreplayed,
)
_NO_EXPERTS = UnusedIf("the model has no experts", lambda run: run.facts.has_experts is False)
_NO_TRACE = UnusedIf(
    "this engine does not report its choices of experts", lambda run: not run.config.generation.has_a_trace
)
_ADVANTAGES_ARE_ZERO = UnusedIf(
    "there is no reward, so every advantage is 0 before the teacher's term is added",
    lambda run: has_no_rewards(run) and not is_custom(run.section.advantage.name),
)


class ReferenceConfig(Section):
    """The frozen reference model that KL terms compare the policy with."""

    refresh: Annotated[PositiveInt | Literal["epoch"] | None, _NO_REFRESH_IN_TIME] = None
    """Copy the policy's weights to the reference every this many steps, or after each `epoch`. Null never does."""
    cluster: Annotated[DevicesConfig, SAME_RESULT] = DevicesConfig()


class RLConfig(TrainingConfig):
    """Options that GRPO, PPO and distillation have in common."""

    learning_rate: Annotated[NonNegativeFloat, COMMON] = 1e-6
    """The peak learning rate."""
    num_prompts_per_step: Annotated[PositiveInt, COMMON] = 32
    """The number of prompts that are sampled in one step."""
    num_generations_per_prompt: int
    num_epochs_per_step: PositiveInt = 1
    """The number of training passes over one step's samples."""
    shuffle_updates: Annotated[bool, _ONE_MINIBATCH] = True
    """Assign a step's groups to its updates at random, afresh in each pass. False keeps their order."""
    clip_ratio: Annotated[float, _LOSS_DOES_NOT_CLIP, _BOTH_BOUNDS_SET, RATIO_IS_ONE, ONLY_TEACHER_KL] = Field(
        0.2, gt=0, lt=1
    )
    """PPO's epsilon: how far a token's probability ratio may move from 1 before it is clipped."""
    kl_coeff: Annotated[NonNegativeFloat, COMMON] = 0.0
    """The weight in the loss of the KL divergence from the reference model, which is the initial model."""
    kl_estimator: Annotated[KLEstimator, unused_when("kl_coeff", 0)] = "k3"
    """How that KL divergence is estimated. A form with `+` has the gradient of k2, and `full` is exact."""
    kl_weighting: Annotated[Literal["none", "current", "old", "sampler"], unused_when("kl_coeff", 0)] = "none"
    """Multiply a token's KL estimate by its probability over a constant one: the `current` policy's, the `old` one's
    or the `sampler`'s. The ratio has a gradient, so the term's gradient is then the divergence's in expectation."""
    kl_clip: Annotated[PositiveFloat | Literal["auto"] | None, unused_when("kl_coeff", 0)] = "auto"
    """The largest size of a token's KL term, after any weighting. `auto` is 10 for `k3`, and no limit otherwise."""
    entropy_coeff: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    value_learning_rate: Annotated[NonNegativeFloat, _PPO_ONLY] = 1e-5
    """The critic's peak learning rate. `ppo.critic.learning_rate` is another spelling."""
    value_clip_ratio: Annotated[PositiveFloat | None, _PPO_ONLY, _ONE_CRITIC_UPDATE] = 0.5
    """How far a value may move towards its return in one step before it is clipped. Null does not clip."""
    max_staleness: NonNegativeFloat = 0
    """How many steps the weights that sampled a token may lag behind the trainer's. Above 0, training is asynchronous:
    the engines sample for later steps while the policy trains. With 0.5 they begin half of the next step's prompts."""
    router_replay: Annotated[bool, _NO_EXPERTS, _NO_TRACE] = True
    """In a mixture of experts, the trainer sends each token to the experts that the sampler sent it to."""
    max_logprob_error: Annotated[PositiveFloat, _LOGPROBS_NOT_COMPARABLE, SAME_RESULT] = 0.1
    """The run warns when the sampler's and the trainer's log-probs differ by more than this, on average."""
    advantage: Annotated[AdvantageConfig, _ADVANTAGES_ARE_ZERO] = AdvantageConfig()
    resampling: ResamplingConfig = ResamplingConfig()
    loss: PolicyLossConfig = PolicyLossConfig()
    importance_sampling: Annotated[ImportanceSamplingConfig, ONLY_TEACHER_KL] = ImportanceSamplingConfig()
    rejection: RejectionConfig = RejectionConfig()
    kl_reward: Annotated[KLRewardConfig, unused_when("kl_reward.coeff", 0)] = KLRewardConfig()
    shaping: ShapingConfig = ShapingConfig()
    dynamic_sampling: Annotated[DynamicSamplingConfig, unused_when("dynamic_sampling.mode", "none")] = (
        DynamicSamplingConfig()
    )
    fire: Annotated[FireConfig, unused_when("fire.enabled", False)] = FireConfig()
    reference: Annotated[ReferenceConfig, NO_REFERENCE] = ReferenceConfig()
    env: EnvConfig = EnvConfig()
    val_generation: Annotated[ValidationSamplingConfig, NO_VALIDATION, SAME_RESULT] = ValidationSamplingConfig()

    @property
    def samples_per_step(self) -> int:
        return self.num_prompts_per_step * self.num_generations_per_prompt

    @property
    def corrects_for_the_sampler(self) -> bool:
        """Whether importance sampling is on."""
        if self.importance_sampling.level == "auto":
            return self.max_staleness > 0 and self.loss.anchor == "old"
        return self.importance_sampling.level != "none"

    @property
    def reward_parts(self) -> dict[str, float]:
        """The weight of each reward that the estimator compares on its own, by its name."""
        if self.advantage.name != "gdpo" or isinstance(self.advantage.parts, list):
            return {}
        return self.advantage.parts or {name: part.weight for name, part in self.env.rewards.items()}

    @property
    def prompts_per_round(self) -> int:
        """The number of prompts that are sampled at a time."""
        if self.dynamic_sampling.mode == "none":
            return self.num_prompts_per_step
        return self.dynamic_sampling.prompts_per_round or self.num_prompts_per_step

    @property
    def has_exact_kl(self) -> bool:
        """Whether a KL term compares the policy with the reference over the whole vocabulary."""
        in_reward = self.kl_reward.coeff > 0 and self.kl_reward.estimator == "full"
        in_loss = self.kl_coeff > 0 and self.kl_estimator == "full"
        return in_reward or in_loss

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
    """GRPO, and the other RL methods that need no critic."""

    num_generations_per_prompt: Annotated[PositiveInt, COMMON] = 8
    """The number of responses to each prompt. An estimator that compares them needs at least two."""


class CriticConfig(UpdateConfig, ModelConfig):
    """PPO's value model, with its own optimizer and layout."""

    model_name: Location | None = Field(None, min_length=1)
    """The model that the critic starts from: a language model or a reward model with the policy's vocabulary. Null uses
    `policy.model_name`."""
    num_epochs_per_step: PositiveInt = 1
    """The number of the critic's training passes over one step's samples."""
    cluster: Annotated[DevicesConfig, SAME_RESULT] = DevicesConfig()


class PPOConfig(RLConfig):
    """PPO with a critic."""

    num_generations_per_prompt: Annotated[PositiveInt, COMMON] = 1
    """The number of responses to each prompt."""
    critic_warmup: NonNegativeInt = 0
    """The number of steps at the start in which only the critic is trained."""
    advantage: CriticAdvantageConfig = CriticAdvantageConfig()
    critic: CriticConfig = CriticConfig()

    @model_validator(mode="after")
    def _fits_a_step(self) -> Self:
        self._require_divides(self.critic, "critic.")
        if self.critic.micro_batch_size and self.critic.max_tokens_per_micro_batch:
            raise ValueError("set critic.micro_batch_size or critic.max_tokens_per_micro_batch, not both")
        return self


class OnPolicyValidationConfig(ValidationSamplingConfig):
    """How distillation samples in validation."""

    temperature: NonNegativeFloat = 1.0
    """The sampling temperature in validation. `val/teacher_kl` estimates the divergence only if it equals
    `generation.temperature`."""


class DistillConfig(RLConfig):
    """On-policy distillation from a teacher."""

    num_generations_per_prompt: Annotated[PositiveInt, COMMON] = 4
    """The number of responses to each prompt."""
    teacher: OnPolicyTeacherConfig = OnPolicyTeacherConfig()
    env: OptionalRewardEnvConfig = OptionalRewardEnvConfig()
    val_generation: Annotated[OnPolicyValidationConfig, NO_VALIDATION, SAME_RESULT] = OnPolicyValidationConfig()
