"""Options of the `data` section."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.section import Arguments, Location, Section

Sources = Annotated[Location | list[Location], Field(min_length=1)]


class FilterConfig(Section):
    min_length: NonNegativeInt = 0
    """Drop and count rows of fewer tokens. In RL and evaluation the prompt is measured."""
    max_length: PositiveInt | None = None
    """Drop and count rows of more tokens, before any truncation."""


class DatasetConfig(Section):
    max_samples: PositiveInt | None = None
    """Train on this many rows, drawn at random. Null takes all."""
    seed: int | None = None
    """Seed of that draw, of the held-out rows and of the order. Null inherits `seed`."""
    filter: FilterConfig = FilterConfig()


class TokenizationConfig(Section):
    add_special_tokens: bool = True
    """Put the tokenizer's start and end tokens around plain text. A chat has those of its template."""
    max_length: int | None = Field(None, ge=2)
    """Most tokens in a row of SFT, DPO or RM. Null inherits `policy.max_seq_len`."""
    truncation_side: Literal["right", "left"] | None = "right"
    """Where a longer row is cut. Null drops it, as `rm` always does in place of cutting on the right."""
    padding_side: Literal["right", "left"] = "right"
    """Accepted with a notice: samples are packed."""


class MediaConfig(Section):
    fetch_urls: bool = False
    """Fetch an image or a video that a row gives by its address. Otherwise that is an error."""
    max_pixels: PositiveInt = 150_000_000
    """Most pixels in an image's file, or in a video's sampled frames together, before the processor scales them."""
    video_fps: PositiveFloat = 2.0
    """Frames to sample from each second of a video's file, and the rate of a list of frames."""
    video_max_frames: int = Field(64, ge=2)
    """Most frames to sample from a file. A longer video is sampled more thinly."""


class DataConfig(Section):
    dataset_name: Sources | None = None
    """Training rows: a Hub id, a path, a glob, a URL, a generated set, or a list of them. Training requires it."""
    dataset_key: str | list[str] = "train"
    """The split to train on, for a source that has splits; or a list, with one for each source."""
    dataset_weights: list[PositiveFloat] | None = None
    """For each source, how many times an epoch takes its rows: 2 is twice, and 0.5 a random half."""
    val_dataset_name: Sources | None = None
    """Validation rows, in the same forms. Null takes `dataset_name` if `val_dataset_key` is set, and else none."""
    val_dataset_key: str | list[str] | None = None
    """The split to validate on. Null takes the first of `validation`, `valid`, `val`, `dev` and `test`."""
    val_fraction: float | None = Field(None, gt=0, lt=1)
    """Hold out this share of the training rows for validation, in place of the two keys above."""
    val_max_samples: PositiveInt | None = None
    """Validate on this many rows, drawn at random. Null takes all."""
    subset: str | None = None
    """The configuration of a Hub data set that has several, such as `main` for GSM8K."""
    dataset_class: str | None = None
    """Your own class or function that reads each source, as `PATH.py:NAME`."""
    dataset_kwargs: Arguments = Field(default_factory=dict)
    """More arguments for it."""
    prompt_key: str | None = None
    """The column with the prompt or conversation, where it is not a usual one. A dot reaches into a nested column."""
    answer_key: str | None = None
    """The column with the answer, for a reward or a metric."""
    response_key: str | None = None
    """The column with the response, for SFT."""
    text_key: str | None = None
    """The column with plain text, for SFT."""
    chosen_key: str | None = None
    """The column with the preferred response of a pair."""
    rejected_key: str | None = None
    """The column with the other response."""
    label_key: str | None = None
    """The column that marks a bad reply with false or 0, as in KTO's rows. SFT drops such rows. Null takes `label`."""
    choice_answer: Literal["index_from_0", "index_from_1", "value"] | None = None
    """What a number means as the answer to a question with choices. Null takes the meaning that fits all rows."""
    ignore_columns: list[str] = Field(default_factory=list)
    """Columns that are not read, such as a `context` that the model must not see. Rewards still get them."""
    image_key: str | None = None
    """The column with a row's images. Null takes `images` or `image`."""
    video_key: str | None = None
    """The column with its videos. Null takes `videos` or `video`."""
    system_prompt: str | None = None
    """A system message for rows that have none."""
    prompt_template: str | None = None
    """Text around each row's first user message, which takes the place of `{prompt}`. `{NAME}` is any column."""
    max_prompt_length: PositiveInt | None = None
    """Most tokens in a prompt to sample from. Null is what `policy.max_seq_len` leaves beside
    `generation.max_new_tokens`."""
    overlong_prompts: Literal["drop", "error", "left", "right", "middle"] = "drop"
    """Drop and count a longer prompt, refuse it, or cut tokens from its left, right or middle."""
    shuffle: bool = True
    """Take the rows in a new random order each epoch."""
    sampler: str | None = None
    """Your own class that orders the rows, as `PATH.py:NAME`."""
    sampler_kwargs: Arguments = Field(default_factory=dict)
    """More arguments for it."""
    drop_last: bool = False
    """Leave out an epoch's last step when it has too few rows."""
    num_workers: NonNegativeInt = 2
    """Chunks of rows that are tokenised at once. The tokenizer spreads each over all cores."""
    cache_dir: str | None = None
    """Where tokenised rows are kept. Null is `assets/nemo_rl` in the Hugging Face cache."""
    prefetch_factor: PositiveInt | None = None
    """Accepted with a notice: rows are tokenised before the first step."""
    pin_memory: bool = False
    """Accepted with a notice, for the same reason."""
    media: MediaConfig = MediaConfig()
    dataset_cfg: DatasetConfig = DatasetConfig()
    tokenization: TokenizationConfig = TokenizationConfig()

    @property
    def validates(self) -> bool:
        return any(key is not None for key in (self.val_dataset_name, self.val_dataset_key, self.val_fraction))

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.val_fraction and (self.val_dataset_name or self.val_dataset_key):
            raise ValueError("set val_fraction, or val_dataset_name and val_dataset_key, but not both")
        sources = len(self.dataset_name) if isinstance(self.dataset_name, list) else 1
        if self.dataset_weights is not None and len(self.dataset_weights) != sources:
            raise ValueError(f"dataset_weights needs one number for each of the {sources} sources in dataset_name")
        if self.prompt_template is not None and not re.search(r"\{\w[^{}]*\}", self.prompt_template):
            raise ValueError("prompt_template needs {prompt}, which stands for the row's own, or a column's {NAME}")
        if self.text_key and (self.prompt_key or self.response_key):
            raise ValueError("set text_key for plain text, or prompt_key and response_key for chats, but not both")
        return self
