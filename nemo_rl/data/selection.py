"""Which sources and splits to read, and what their metrics are called."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.config.data import DataConfig
from nemo_rl.config.objects import is_reference
from nemo_rl.data.splits import VALIDATION_SPLITS, stem_of
from nemo_rl.errors import UserError


@dataclass(frozen=True)
class Selection:
    """Which sources to read and which split of them, with the config's keys for messages."""

    names: str | list[str]
    name_key: str  # such as "data.dataset_name"
    split: str | list[str] | None  # one for all the names, or one for each
    split_key: str  # such as "data.dataset_key"
    usual_splits: Sequence[str] = VALIDATION_SPLITS

    @classmethod
    def training(cls, config: DataConfig) -> "Selection":
        assert config.dataset_name
        return cls(config.dataset_name, "data.dataset_name", config.dataset_key, "data.dataset_key")

    @classmethod
    def validation(cls, config: DataConfig) -> "Selection":
        """Select `data.val_dataset_name`, or else the validation split of `data.dataset_name`."""
        key = "val_dataset_name" if config.val_dataset_name else "dataset_name"
        return cls(getattr(config, key), f"data.{key}", config.val_dataset_key, "data.val_dataset_key")

    def sources(self) -> list[tuple[str, str | None]]:
        """Return the name and the split of each source."""
        names = [self.names] if isinstance(self.names, str) else self.names
        splits = self.split if isinstance(self.split, list) else [self.split] * len(names)
        if len(splits) != len(names):
            raise UserError(f"{self.split_key}: give one split, or one for each of the {len(names)} sources")
        return list(zip(names, splits, strict=True))


def metric_names(names: Sequence[str]) -> list[str]:
    """Return a short name for each source, under which its metrics are reported.

    That is the last part of its path. Where two would be equal, the folder is added, and then the position.
    """
    paths = [_path_parts(name) for name in names]
    for length in (1, 2):
        short_names = ["_".join(parts[-length:]) for parts in paths]
        if len(set(short_names)) == len(short_names):
            return short_names
    return [f"{parts[-1]}_{number}" for number, parts in enumerate(paths, 1)]


def _path_parts(name: str) -> list[str]:
    """Split a source's name at its slashes, without the extension and the characters that no metric's name can have."""
    if is_reference(name):
        return ["data"]
    path = Path(name.removeprefix("generated:").strip("/."))
    words = []
    for part in (*path.parent.parts, stem_of(path.name)):
        word = re.sub(r"[^\w.-]", "", part).strip("._-")
        if word:
            words.append(word)
    return words or ["data"]
