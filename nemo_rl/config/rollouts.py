"""Options of how an RL step's responses are drawn, rewarded and chosen."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.marks import UnusedIf, unused_unless, unused_when
from nemo_rl.config.section import Section

_NO_REWARD = UnusedIf("there is no reward", lambda run: not run.config.env.has_a_reward)


class ShapingConfig(Section):
    """Changes to each response's reward. They are applied in the order of the fields."""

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
    mask_truncated: bool = False
    """Leave responses that hit the token limit out of the policy loss. Their rewards still count in their groups."""
    mask_equal_groups: bool = False
    """Leave groups whose rewards are all equal out of the policy's loss, its normaliser and its KL term."""

    @property
    def changes_rewards(self) -> bool:
        """Whether any option is set that changes a reward. Masking does not."""
        return self.model_copy(update={"mask_truncated": False, "mask_equal_groups": False}) != ShapingConfig()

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
