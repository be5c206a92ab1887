"""Options of the `data` section."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.conditions import (
    NO_PROMPTS,
    NO_VALIDATION,
    SAMPLING_ONLY,
    SUPERVISED_ALGORITHMS,
    TEXT_MODEL,
    TRAINING_ONLY,
)
from nemo_rl.config.marks import BY_CONTENT, COMMON, SAME_RESULT, OnlyIn, UnusedIf, only_in, unused_when
from nemo_rl.config.section import Arguments, Location, Section

ENVIRONMENT_TASKS = "generated:environment"  # the name of the data set that an environment brings with it
GYM_REQUEST = "responses_create_params"  # the column in which a row of NeMo Gym has its prompt and its tools

Sources = Annotated[Location | list[Location], Field(min_length=1)]
Fractions = PositiveFloat | list[Annotated[float, Field(ge=0, lt=1)]]


_SUPERVISED_ONLY = OnlyIn(
    SUPERVISED_ALGORITHMS,
    "the algorithm samples responses, so data.max_prompt_length limits its prompts",
    lambda parts: parts.loss,
)
_READS_RESPONSES = OnlyIn(
    ("sft", "kto"), "the algorithm is not sft or kto, or an evaluation of the loss", lambda parts: parts.loss
)
_HAS_RESPONSES = OnlyIn(
    ("sft", "dpo", "kto"),
    "the algorithm is not sft, dpo or kto, or an evaluation of the loss",
    lambda parts: parts.loss,
)
_READS_TEXT = OnlyIn(("sft",), "the algorithm is not sft, or an evaluation of the loss", lambda parts: parts.loss)
_GENERATES_FOR_TRAINING = UnusedIf(
    "`generate` answers the rows of data.dataset_name",
    lambda run: run.config.only_generates and run.section.dataset_name,
)
_EVAL_NAMES_ROWS = UnusedIf(
    "the run is an evaluation of eval.dataset_name",
    lambda run: run.config.algorithm == "eval" and run.config.eval.dataset_name,
)
_HAS_SAMPLER = UnusedIf("data.sampler orders the rows", lambda run: run.section.sampler)


class FilterConfig(Section):
    """Limits on the length of the rows that are kept."""

    min_length: NonNegativeInt = 0
    """Drop rows with fewer tokens than this, and report how many. In RL and evaluation, only the prompt is measured."""
    max_length: PositiveInt | None = None
    """Drop rows with more tokens than this before any truncation, and report how many."""


class DatasetConfig(Section):
    """Which of the rows are used."""

    max_samples: Annotated[PositiveInt | None, TRAINING_ONLY] = None
    """Train on this many rows, drawn at random. Null uses all."""
    seed: int | None = None
    """The seed for that draw, for the held-out rows and for the order of the rows. Null uses `seed`."""
    filter: FilterConfig = FilterConfig()


class TokenizationConfig(Section):
    """How the rows of SFT, DPO, KTO and reward models become tokens."""

    add_special_tokens: bool = True
    """Put the tokenizer's start and end tokens around plain text. A chat gets those of its template."""
    max_length: int | None = Field(None, ge=2)
    """The maximum number of tokens in a row. Null uses `policy.max_seq_len`."""
    max_prompt_length: Annotated[PositiveInt | None, _HAS_RESPONSES] = None
    """Keep only this many of the last tokens before a row's first trained token. `max_length` then applies to the
    rest."""
    truncation_side: Literal["right", "left", "keep_end"] | None = "right"
    """The side on which a longer row is truncated. Null drops the row. `rm` drops it for `right` too. `left` keeps a
    BOS token and cuts both sides of a pair alike, and `keep_end` keeps just each sequence's last tokens, as in TRL."""
    padding_side: Literal["right", "left"] = "right"
    """Ignored. It is accepted so that configs for NVIDIA's NeMo RL load."""

    @property
    def cuts_prompts(self) -> bool:
        """Whether a long row loses tokens from its start."""
        return self.truncation_side in ("left", "keep_end") or self.max_prompt_length is not None


class MediaConfig(Section):
    """How images and videos are read."""

    fetch_urls: bool = False
    """Download an image or a video that a row gives as a URL. If false, such a row is an error."""
    max_pixels: PositiveInt = 150_000_000
    """The maximum number of pixels in an image file, or in all the sampled frames of a video, before the processor
    scales them."""
    video_fps: PositiveFloat = 2.0
    """Frames to sample from each second of a video file. It is also the frame rate of a video given as a list of
    frames."""
    video_max_frames: int = Field(64, ge=2)
    """The maximum number of frames to sample from a video file. A longer video is sampled at a lower rate."""


class DataConfig(Section):
    """Where the rows come from, which columns to read, and the order of training."""

    dataset_name: Annotated[Sources | None, _EVAL_NAMES_ROWS, COMMON, BY_CONTENT] = None
    """The training data: a Hub id, a path, a glob, a URL, a generated set, or a list of them. Training requires it,
    unless the environment is `openenv` or `verifiers`, whose own tasks are `generated:environment`."""
    dataset_key: Annotated[str | list[str], _EVAL_NAMES_ROWS] = "train"
    """The split to train on, if the source has splits. `train[:100]` and `train[-50:]` take some of its rows. For
    several sources, give a list with one split for each."""
    dataset_weights: Annotated[list[PositiveFloat] | None, TRAINING_ONLY] = None
    """For each source, how often an epoch uses its rows: 2 is twice, and 0.5 is a random half."""
    dataset_shares: Annotated[list[PositiveFloat] | None, TRAINING_ONLY] = None
    """For each source, its share of the rows that are trained on, whatever its size. Rows are then drawn with
    replacement, and an epoch is as many draws as there are rows."""
    val_dataset_name: Annotated[Sources | None, _EVAL_NAMES_ROWS, _GENERATES_FOR_TRAINING, SAME_RESULT] = None
    """The validation data, in the same forms as `dataset_name`. Null uses `dataset_name` if `val_dataset_key` is set.
    Otherwise there is no validation."""
    val_dataset_key: Annotated[str | list[str] | None, _EVAL_NAMES_ROWS, _GENERATES_FOR_TRAINING, SAME_RESULT] = None
    """The split to validate on. Null uses the first that exists of `validation`, `valid`, `val`, `dev`, `test`,
    `eval` and `holdout`."""
    val_fraction: Annotated[Fractions | None, _EVAL_NAMES_ROWS, COMMON, BY_CONTENT] = None
    """Hold out this fraction of the training rows for validation, beside any in `val_dataset_name` or
    `val_dataset_key`. A list has one fraction for each source, which may be 0. A whole number above 1 counts rows."""
    val_max_samples: Annotated[PositiveInt | None, TRAINING_ONLY, NO_VALIDATION, SAME_RESULT] = None
    """Validate on this many rows, drawn at random. Null uses all. An evaluation has `eval.max_samples` for this."""
    read_limit: PositiveInt | None = None
    """Read only the first this many rows of each source, which is quick for a trial on a large one. Null reads all."""
    subset: str | None = None
    """The configuration of a Hub data set that has several, such as `main` for GSM8K."""
    dataset_class: Annotated[str | None, BY_CONTENT] = None
    """Your own class or function that reads each source, as `PATH.py:NAME`."""
    dataset_kwargs: Annotated[Arguments, unused_when("dataset_class", None), BY_CONTENT] = Field(default_factory=dict)
    """Keyword arguments for `dataset_class`."""
    prompt_key: str | None = None
    """The column with the prompt or conversation, if it has an unusual name. A dot reaches into a nested column."""
    answer_key: Annotated[str | None, SAMPLING_ONLY, NO_PROMPTS] = None
    """The column with the correct answer, for a reward or a metric."""
    response_key: Annotated[str | None, _READS_RESPONSES] = None
    """The column with the response."""
    text_key: Annotated[str | None, _READS_TEXT] = None
    """The column with plain text."""
    chosen_key: Annotated[str | None, only_in("dpo", "kto", "rm")] = None
    """The column with the preferred response of a pair."""
    rejected_key: Annotated[str | None, only_in("dpo", "kto", "rm")] = None
    """The column with the rejected response of a pair."""
    label_key: str | None = None
    """The column that marks a bad reply with false or 0. KTO learns from such rows, and SFT drops them. Null uses
    `label`."""
    choice_answer: Literal["index_from_0", "index_from_1", "value"] | None = None
    """What a number means as the answer to a multiple-choice question. Null uses the meaning that fits all rows."""
    ignore_columns: list[str] = Field(default_factory=list)
    """Columns that are not read, such as a `context` that the model must not see. Rewards still get them."""
    require_messages: bool = False
    """Stop at a row whose prompt is text, rather than make it a user's message. A config that is imported from TRL sets
    this, because TRL gives such a prompt no chat template."""
    image_key: str | None = None
    """The column with a row's images. Null uses `images` or `image`."""
    video_key: str | None = None
    """The column with a row's videos. Null uses `videos` or `video`."""
    system_prompt: str | None = None
    """A system message for rows that have none."""
    prompt_template: str | None = None
    """A template for each row's first user message. `{prompt}` stands for the message, and `{NAME}` for any column."""
    max_prompt_length: Annotated[PositiveInt | None, SAMPLING_ONLY, NO_PROMPTS] = None
    """The maximum number of tokens in a prompt. Null is `policy.max_seq_len` minus `generation.max_new_tokens`."""
    overlong_prompts: Annotated[Literal["drop", "error", "left", "right", "middle"], SAMPLING_ONLY, NO_PROMPTS] = "drop"
    """What to do with a longer prompt: drop it, stop with an error, or cut tokens from its left, right or middle."""
    shuffle: Annotated[bool, TRAINING_ONLY, _HAS_SAMPLER] = True
    """Shuffle the rows at the start of each epoch."""
    sampler: Annotated[str | None, TRAINING_ONLY, BY_CONTENT] = None
    """Your own class that orders the rows, as `PATH.py:NAME`."""
    sampler_kwargs: Annotated[Arguments, unused_when("sampler", None)] = Field(default_factory=dict)
    """Keyword arguments for `sampler`."""
    drop_last: Annotated[bool, TRAINING_ONLY] = False
    """Skip the last step of an epoch if there are too few rows left to fill it."""
    num_workers: Annotated[NonNegativeInt, SAME_RESULT] = 2
    """How many chunks of rows are tokenised at once. The tokenizer spreads each chunk over all cores."""
    cache_dir: Annotated[str | None, SAME_RESULT] = None
    """Where parsed and tokenised rows are cached. Null is `assets/nemo_rl/rows` in the Hugging Face cache."""
    prefetch_factor: Annotated[PositiveInt | None, SAME_RESULT] = None
    """Ignored. It is accepted so that configs for NVIDIA's NeMo RL load."""
    pin_memory: Annotated[bool, SAME_RESULT] = False
    """Ignored. It is accepted so that configs for NVIDIA's NeMo RL load."""
    media: Annotated[MediaConfig, TEXT_MODEL] = MediaConfig()
    dataset_cfg: DatasetConfig = DatasetConfig()
    tokenization: Annotated[TokenizationConfig, _SUPERVISED_ONLY] = TokenizationConfig()

    @property
    def has_validation(self) -> bool:
        """Whether there is validation data."""
        return self.names_validation or self.val_fraction is not None

    @property
    def names_validation(self) -> bool:
        """Whether validation has a data set or a split of its own."""
        return self.val_dataset_name is not None or self.val_dataset_key is not None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        size = self.val_fraction
        if isinstance(size, float) and not (size < 1 or (size > 1 and size.is_integer())):
            raise ValueError("val_fraction must be a fraction below 1, or a whole number of rows above 1")
        sources = len(self.dataset_name) if isinstance(self.dataset_name, list) else 1
        if isinstance(self.val_fraction, list):
            if len(self.val_fraction) != sources:
                raise ValueError(f"val_fraction needs one number, or one for each of the {sources} sources")
            if not any(self.val_fraction):
                raise ValueError("val_fraction holds out no row. Make one of its numbers larger than 0, or set null")
        for key, numbers in (("dataset_weights", self.dataset_weights), ("dataset_shares", self.dataset_shares)):
            if numbers is not None and len(numbers) != sources:
                raise ValueError(f"{key} needs one number for each of the {sources} sources in dataset_name")
        if self.dataset_shares and (self.dataset_weights or self.sampler or not self.shuffle):
            raise ValueError("dataset_shares draws the rows, so leave out dataset_weights, sampler and shuffle=false")
        if self.prompt_template is not None and not re.search(r"\{\w[^{}]*\}", self.prompt_template):
            raise ValueError("prompt_template needs {prompt}, which stands for the row's prompt, or a column as {NAME}")
        if self.text_key and (self.prompt_key or self.response_key):
            raise ValueError("set text_key for plain text, or prompt_key and response_key for chats, but not both")
        return self
