"""Options of the `eval` section."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from nemo_rl.config.data import Sources
from nemo_rl.config.environment import EnvConfig
from nemo_rl.config.marks import COMMON, UnusedIf
from nemo_rl.config.section import CUSTOM_PATTERN, Arguments, Section

Metric = Literal["accuracy", "exact_match", "bleu", "rouge"]
# The names of the built-in metrics, which a custom metric cannot have.
_TAKEN = r"accuracy(_low|_high)?|exact_match|bleu|rouge[12L]?|count|reward(_\w+)?|response_length|truncated|timed_out"


_NO_ACCURACY = UnusedIf("accuracy is not among eval.metrics", lambda run: "accuracy" not in run.section.metrics)
_DATA_NAMES_ROWS = UnusedIf(
    "the rows are the data section's validation data",
    lambda run: run.config.data.has_validation and not run.section.dataset_name,
)


class CustomMetricConfig(Section):
    """One entry of `eval.custom_metrics`."""

    type: str = Field(pattern=f"^(exact_match|contains|math|{CUSTOM_PATTERN})$")
    normalize: bool = False
    metric_kwargs: Arguments = Field(default_factory=dict)

    @property
    def compares_text(self) -> bool:
        return self.type in ("exact_match", "contains")

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        misplaced = self.metric_kwargs if self.compares_text else self.normalize
        if misplaced:
            raise ValueError("normalize is for exact_match and contains, and metric_kwargs for a function")
        return self


class EvalConfig(Section):
    """What `nemo-rl eval` samples, and how it scores the responses."""

    dataset_name: Annotated[Sources | None, COMMON] = None
    """The data to evaluate on. Null uses the validation data of the `data` section, or else `data.dataset_name`."""
    dataset_key: Annotated[str | list[str] | None, _DATA_NAMES_ROWS] = None
    """The split to evaluate on. Null uses the first that exists of `test`, `validation`, `valid`, `val` and `dev`."""
    max_samples: Annotated[PositiveInt | None, COMMON] = None
    """Evaluate on this many rows, drawn at random. Null uses all."""
    seed: int | None = None
    """The seed for that draw and for sampling. Null uses `seed`."""
    num_tests_per_prompt: Annotated[PositiveInt, COMMON] = 1
    """The number of responses to sample for each prompt. With one, `generation.temperature` defaults to 0."""
    pass_k: Annotated[list[PositiveInt] | None, _NO_ACCURACY] = None
    """The values of k to report pass@k for. Null uses `num_tests_per_prompt` and the powers of 2 below it."""
    metrics: Annotated[list[Metric], COMMON] = Field(default_factory=lambda: list[Metric](["accuracy"]))
    """Any of `accuracy`, `exact_match`, `bleu` and `rouge`. Accuracy is judged by `eval.env.reward`."""
    custom_metrics: dict[str, CustomMetricConfig] = Field(default_factory=dict)
    """More metrics by name. Each has a `type`: `exact_match` or `contains`, which take `normalize`; or `math` or
    `PATH.py:NAME`, which take `metric_kwargs`."""
    env: Annotated[EnvConfig, _NO_ACCURACY] = EnvConfig()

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
