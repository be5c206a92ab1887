"""Options of the `eval` section."""

import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from nemo_rl.config.conditions import NO_PROMPTS, NO_ROWS, ONLY_GENERATES
from nemo_rl.config.data import Sources
from nemo_rl.config.environment import EnvConfig
from nemo_rl.config.marks import COMMON, UnusedIf, unused_when
from nemo_rl.config.section import CUSTOM_PATTERN, Arguments, Section

Metric = Literal["accuracy", "exact_match", "bleu", "rouge", "loss"]
# The names of the built-in metrics, which a custom metric cannot have.
_TAKEN = (
    r"accuracy(_low|_high)?|exact_match|bleu|rouge[12L]?|loss(_tokens)?|perplexity|lm_eval|count|reward(_\w+)?"
    r"|response_length|truncated|timed_out"
)


_NO_ACCURACY = UnusedIf("accuracy is not among eval.metrics", lambda run: not run.config.eval_parts.rewards)
_DATA_NAMES_ROWS = UnusedIf(
    "the rows are the data section's validation data",
    lambda run: run.config.data.has_validation and not (run.section.dataset_name or run.config.only_generates),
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


class LmEvalConfig(Section):
    """Benchmarks of lm-eval, EleutherAI's evaluation harness. The names are those of its own options."""

    tasks: Annotated[list[str], COMMON] = Field(default_factory=list)
    """The tasks, groups or tags to run, or the paths of their YAML files. It needs the extra `lm-eval`. With these,
    rows of your own are evaluated only if `eval.dataset_name` names them."""
    include_path: str | None = None
    """A folder with tasks of your own."""
    num_fewshot: NonNegativeInt | None = None
    """The number of solved examples in each prompt. Null uses each task's own, and a task that sets 0 keeps it."""
    limit: PositiveInt | None = None
    """Run only the first this many documents of each task. Null runs all."""
    apply_chat_template: bool = False
    """Write each prompt with the model's chat template, and its solved examples as earlier turns."""
    system_instruction: str | None = None
    """A text to put before each prompt. With the chat template, it is the system message."""
    gen_kwargs: Arguments = Field(default_factory=dict)
    """Changes to how the tasks sample: `max_gen_toks`, `until`, `do_sample`, `temperature`, `top_p`, `top_k`, `min_p`,
    `min_new_tokens` and the penalties."""
    confirm_run_unsafe_code: bool = False
    """Allow tasks that run the model's code on this machine, outside any sandbox."""


class EvalParts(NamedTuple):
    """What an evaluation does."""

    responses: bool  # it samples responses to the prompts of the user's rows
    rewards: bool  # it scores them with `eval.env`
    loss: bool  # it measures the loss on the rows' own replies
    lm_eval: bool

    @property
    def rows(self) -> bool:
        """Whether it reads rows of the user's."""
        return self.responses or self.loss


class EvalConfig(Section):
    """What `nemo-rl eval` measures. `nemo-rl generate` takes its rows and its environment from here too."""

    dataset_name: Annotated[Sources | None, COMMON] = None
    """The data to evaluate on. Null uses the validation data of the `data` section, or else `data.dataset_name`."""
    dataset_key: Annotated[str | list[str] | None, NO_ROWS, _DATA_NAMES_ROWS] = None
    """The split to evaluate on. Null uses the first that exists of `test`, `validation`, `valid`, `val`, `dev`,
    `eval` and `holdout`."""
    max_samples: Annotated[PositiveInt | None, NO_ROWS, COMMON] = None
    """Evaluate on this many rows, drawn at random. Null uses all."""
    seed: int | None = None
    """The seed for that draw and for sampling. Null uses `seed`."""
    num_tests_per_prompt: Annotated[PositiveInt, NO_PROMPTS, COMMON] = 1
    """The number of responses to sample for each prompt. With one, `generation.temperature` defaults to 0."""
    pass_k: Annotated[list[PositiveInt] | None, ONLY_GENERATES, _NO_ACCURACY] = None
    """The values of k to report pass@k for. Null uses `num_tests_per_prompt` and the powers of 2 below it."""
    metrics: Annotated[list[Metric], ONLY_GENERATES, NO_ROWS, COMMON] = Field(
        default_factory=lambda: list[Metric](["accuracy"])
    )
    """Any of `accuracy`, `exact_match`, `bleu`, `rouge` and `loss`. Accuracy is judged by `eval.env.reward`. `loss`
    gives the loss and the perplexity of the rows' own replies."""
    custom_metrics: Annotated[dict[str, CustomMetricConfig], ONLY_GENERATES, NO_ROWS] = Field(default_factory=dict)
    """More metrics by name. Each has a `type`: `exact_match` or `contains`, which take `normalize`; or `math` or
    `PATH.py:NAME`, which take `metric_kwargs`."""
    env: Annotated[EnvConfig, NO_ROWS, _NO_ACCURACY] = EnvConfig()
    lm_eval: Annotated[LmEvalConfig, ONLY_GENERATES, unused_when("lm_eval.tasks", [])] = LmEvalConfig()

    @property
    def parts(self) -> EvalParts:
        has_rows = bool(self.dataset_name or not self.lm_eval.tasks)
        return EvalParts(
            responses=has_rows and bool(self.custom_metrics or set(self.metrics) - {"loss"}),
            rewards=has_rows and "accuracy" in self.metrics,
            loss=has_rows and "loss" in self.metrics,
            lm_eval=bool(self.lm_eval.tasks),
        )

    @model_validator(mode="after")
    def _can_be_computed(self) -> Self:
        if max(self.pass_k or [0]) > self.num_tests_per_prompt:
            raise ValueError(f"pass_k cannot exceed num_tests_per_prompt ({self.num_tests_per_prompt})")
        if not any(self.parts):
            raise ValueError("metrics and custom_metrics are both empty")
        for name in self.custom_metrics:
            if re.fullmatch(_TAKEN, name) or not re.fullmatch(r"[\w.-]+", name):
                raise ValueError(f"custom_metrics.{name}: choose a name of letters and digits that no other metric has")
        return self
