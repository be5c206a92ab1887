"""Options of the `eval` section."""

import re
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from nemo_rl.config.data import Sources
from nemo_rl.config.environment import EnvConfig
from nemo_rl.config.section import CUSTOM_PATTERN, Arguments, Section

Metric = Literal["accuracy", "exact_match", "bleu", "rouge"]
_TAKEN = r"accuracy(_low|_high)?|exact_match|bleu|rouge[12L]?|count|reward(_\w+)?|response_length|truncated|timed_out"


class CustomMetricConfig(Section):
    type: str = Field(pattern=f"^(exact_match|contains|math|{CUSTOM_PATTERN})$")
    normalize: bool = False
    metric_kwargs: Arguments = Field(default_factory=dict)

    @property
    def compares_text(self) -> bool:
        return self.type in ("exact_match", "contains")

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if self.metric_kwargs if self.compares_text else self.normalize:
            raise ValueError("normalize is for exact_match and contains, and metric_kwargs for a function")
        return self


class EvalConfig(Section):
    dataset_name: Sources | None = None
    """The rows. Null takes the validation rows of the `data` section, or else `data.dataset_name`."""
    dataset_key: str | list[str] | None = None
    """The split. Null takes the first of `test`, `validation`, `valid`, `val` and `dev`."""
    max_samples: PositiveInt | None = None
    """Evaluate on this many rows, drawn at random. Null takes all."""
    seed: int | None = None
    """Seed of that draw and of sampling. Null inherits `seed`."""
    num_tests_per_prompt: PositiveInt = 1
    """Responses to each prompt. With one, `generation.temperature` defaults to 0."""
    pass_k: list[PositiveInt] | None = None
    """The k of pass@k. Null takes the powers of 2 below `num_tests_per_prompt`, and that itself."""
    metrics: list[Metric] = Field(default_factory=lambda: list[Metric](["accuracy"]))
    """Any of `accuracy`, `exact_match`, `bleu` and `rouge`. Accuracy is by `eval.env.reward`."""
    custom_metrics: dict[str, CustomMetricConfig] = Field(default_factory=dict)
    """More metrics by name. Each has a `type`: `exact_match` or `contains`, which take `normalize`; or `math` or
    `PATH.py:NAME`, which take `metric_kwargs`."""
    env: EnvConfig = EnvConfig()

    @model_validator(mode="after")
    def _can_be_computed(self) -> Self:
        if max(self.pass_k or [0]) > self.num_tests_per_prompt:
            raise ValueError(f"pass_k cannot exceed num_tests_per_prompt ({self.num_tests_per_prompt})")
        if not (self.metrics or self.custom_metrics):
            raise ValueError("metrics and custom_metrics are both empty")
        for name in self.custom_metrics:
            if re.fullmatch(_TAKEN, name) or not re.fullmatch(r"[\w.-]+", name):
                raise ValueError(f"custom_metrics.{name}: choose a name of letters and digits that no other metric has")
        return self
