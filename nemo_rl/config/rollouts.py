"""Options of how an RL step's responses are drawn, rewarded and chosen."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.section import Section


class ShapingConfig(Section):
    zero_truncated: bool = False
    """A response that was cut off scores 0."""
    min: float | None = None
    """Then raise lower rewards to this."""
    max: float | None = None
    """And lower higher ones to this."""
    scale: PositiveFloat = 1.0
    """Then multiply by this. `env.reward_scale` is another spelling."""
    shift: float = 0.0
    """Then add this."""
    overlong_buffer: NonNegativeInt = 0
    """Then, over this many last tokens before `generation.max_new_tokens`, charge a penalty that grows linearly."""
    overlong_penalty: PositiveFloat = 1.0
    """That penalty at the limit."""
    mask_truncated: bool = False
    """Leave responses that were cut off out of the policy's loss. Their rewards still count in their groups."""
    mask_equal_groups: bool = False
    """Leave groups whose rewards are all equal out of the policy's loss, its normaliser and its KL term."""

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.min is not None and self.max is not None and self.min >= self.max:
            raise ValueError(f"min ({self.min:g}) must be below max ({self.max:g})")
        return self


class DynamicSamplingConfig(Section):
    mode: Literal["none", "filter", "replace"] = "none"
    """Drop the groups whose responses all score alike. `filter` samples more prompts in their place, and `replace`
    repeats the other groups."""
    metric: str = Field("reward", min_length=1)
    """The score: `reward`, before the length penalty, or a part that is logged as `reward/NAME`, by that NAME."""
    prompts_per_round: PositiveInt | None = None
    """Prompts that are sampled at a time. Null is `num_prompts_per_step`."""
    max_rounds: PositiveInt = 30
    """Most rounds in a step. It then goes on with the groups that it has found, and stops the run if there is none."""
    min_replace_ratio: float = Field(0.3, gt=0, le=1)
    """`replace` samples until it has found this share of a step's groups."""


class FireConfig(Section):
    enabled: bool = False
    """FIRE sampling: draw the first token of each training response at a high temperature."""
    temperature: PositiveFloat = 30.0
    """That temperature."""
    top_k: PositiveInt = 16
    """How many of the likeliest tokens it is drawn from."""
