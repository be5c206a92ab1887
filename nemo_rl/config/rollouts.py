"""Options of how an RL step's responses are drawn, rewarded and chosen."""

from typing import Annotated, Literal, Self

from pydantic import Field, NegativeFloat, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.marks import UnusedIf, unused_unless, unused_when
from nemo_rl.config.section import Section

_NO_REWARD = UnusedIf("there is no reward", lambda run: not run.config.env.has_a_reward)
_NO_MARKER = unused_when("marker", None)

# What can be wrong with the form of a reply. `data/chat/faults.py` finds them.
Fault = Literal["malformed_call", "stray_reasoning_mark", "unfinished_reasoning", "repeated_reasoning", "no_answer"]


class BrevityConfig(Section):
    """A reward for short answers to the prompts that ask for little effort."""

    marker: str | None = Field(None, min_length=1)
    """The text by which a prompt's last user message asks for little effort. Null leaves all rewards as they are."""
    length: Annotated[PositiveInt, _NO_MARKER] = 4096
    """The tokens of the last reply at which brevity is 0. It is `weight` x (1 - tokens / this), and at most 1."""
    weight: Annotated[PositiveFloat, _NO_MARKER] = 0.1
    """The brevity of an empty reply. A shorter reply than `length` has its reward multiplied by 1 + its brevity."""
    penalty: Annotated[NonNegativeFloat, _NO_MARKER] = 1.0
    """A longer reply than `length` has this times its brevity, which is negative, added to its reward."""


class ShapingConfig(Section):
    """Changes to each response's reward. They are applied in the order of the fields."""

    brevity: Annotated[BrevityConfig, _NO_REWARD] = BrevityConfig()
    zero_if: Annotated[list[Fault], _NO_REWARD] = Field(default_factory=list)
    """Give a reward of 0 to an episode with any of these faults: `malformed_call`, `stray_reasoning_mark`,
    `unfinished_reasoning`, `repeated_reasoning` or `no_answer`."""
    zero_if_tokens: Annotated[list[NonNegativeInt], _NO_REWARD] = Field(default_factory=list)
    """Give a reward of 0 to an episode in which the policy sampled any of these token ids."""
    zero_truncated: Annotated[bool, _NO_REWARD] = False
    """Give a reward of 0 to a response that hit the token limit."""
    min: Annotated[float | None, _NO_REWARD] = None
    """Clip rewards from below at this value, after `zero_truncated`."""
    max: Annotated[float | None, _NO_REWARD] = None
    """Clip rewards from above at this value, after `zero_truncated`."""
    scale: Annotated[PositiveFloat, _NO_REWARD] = 1.0
    """Multiply the clipped rewards by this. `env.reward_scale` is another spelling."""
    shift: Annotated[float, _NO_REWARD] = 0.0
    """Add this to the scaled rewards."""
    overlong_buffer: NonNegativeInt = 0
    """DAPO's length penalty, which is applied last. It grows linearly over this many tokens before
    `generation.max_new_tokens`."""
    overlong_penalty: Annotated[PositiveFloat, unused_when("overlong_buffer", 0)] = 1.0
    """The size of that penalty at the token limit."""
    overlong_counts_prompt: Annotated[bool, unused_when("overlong_buffer", 0)] = False
    """Measure the prompt and the response together for that penalty, against `policy.max_seq_len`."""
    advantage_if: dict[Fault, NegativeFloat] = Field(default_factory=dict)
    """The advantage of each token of a reply with one of those faults, in place of the estimator's. The first that
    applies counts. The episode's other replies keep theirs."""
    mask_truncated: bool = False
    """Leave responses that hit the token limit out of the policy loss. Their rewards still count in their groups."""
    mask_equal_groups: bool = False
    """Leave groups whose rewards are all equal out of the policy's loss, its normaliser and its KL term."""

    @property
    def changes_rewards(self) -> bool:
        """Whether any option is set that changes a reward. Masking and `advantage_if` do not."""
        others = {"advantage_if", "mask_truncated", "mask_equal_groups"}
        return self.model_dump(exclude=others) != ShapingConfig().model_dump(exclude=others)

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.min is not None and self.max is not None and self.min >= self.max:
            raise ValueError(f"min ({self.min:g}) must be below max ({self.max:g})")
        return self


class DynamicSamplingConfig(Section):
    """DAPO's dynamic sampling, which avoids training on groups that have nothing to learn from."""

    mode: Literal["none", "filter", "replace"] = "none"
    """Drop the groups whose responses all have the same score. `filter` samples more prompts to replace them, and
    `replace` repeats the other groups."""
    metric: str = Field("reward", min_length=1)
    """The score to compare: `reward`, before the length penalty, or the NAME of a reward that is logged as
    `reward/NAME`."""
    prompts_per_round: PositiveInt | None = None
    """The number of prompts to sample in each round. Null uses `num_prompts_per_step`."""
    max_rounds: PositiveInt = 30
    """The maximum number of rounds in a step. After that the step trains on the groups that it has found, and the run
    stops if there are none."""
    min_replace_ratio: Annotated[float, unused_unless("mode", "replace")] = Field(0.3, gt=0, le=1)
    """`replace` keeps sampling until it has found this fraction of a step's groups."""


class FireConfig(Section):
    """FIRE sampling, which makes responses more varied."""

    enabled: bool = False
    """FIRE sampling: draw the first token of each training response at a high temperature."""
    temperature: PositiveFloat = 30.0
    """The temperature for the first token."""
    top_k: PositiveInt = 16
    """The first token is drawn from this many of the likeliest tokens."""
