"""Options of the `data` section."""

from typing import Literal

from pydantic import Field, PositiveInt

from nemo_rl.config.section import Section


class DatasetConfig(Section):
    max_samples: PositiveInt | None = None
    """Train on this many rows, drawn at random. Null takes all."""
    seed: int | None = None
    """Seed of that draw and of the order of rows. Null inherits `seed`."""


class DataConfig(Section):
    dataset_name: str | list[str] = Field(min_length=1)
    """Training rows: a Hub id, a path, a glob, `generated:arithmetic`, or a list of them."""
    dataset_key: str = "train"
    """The split to train on, for a source that has splits."""
    val_dataset_name: str | list[str] | None = Field(None, min_length=1)
    """Validation rows, in the same forms. Null takes `dataset_name` if `val_dataset_key` is set, and else none."""
    val_dataset_key: str | None = None
    """The split to validate on. Null takes the first of `validation`, `valid`, `val`, `dev` and `test`."""
    subset: str | None = None
    """The configuration of a Hub data set that has several, such as `main` for GSM8K."""
    prompt_key: str | None = None
    """The column with the prompt, where it is not a usual one. A dot reaches into a nested column."""
    answer_key: str | None = None
    """The column with the answer, where it is not a usual one. A dot reaches into a nested column."""
    system_prompt: str | None = None
    """A system message for rows that have none."""
    max_prompt_length: PositiveInt | None = None
    """Most tokens in a prompt. Null is what `policy.max_seq_len` leaves beside `generation.max_new_tokens`."""
    overlong_prompts: Literal["drop", "error", "left", "right", "middle"] = "drop"
    """Drop and count a longer prompt, refuse it, or cut tokens from its left, right or middle."""
    shuffle: bool = True
    """Take the rows in a new random order each epoch."""
    drop_last: bool = False
    """Leave out an epoch's last step when it has too few rows."""
    dataset_cfg: DatasetConfig = DatasetConfig()
