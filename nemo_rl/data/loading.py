"""The training and validation rows that the `data` section describes."""

import hashlib
import logging
import random
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from nemo_rl.config.data import DataConfig
from nemo_rl.config.objects import is_reference, readable
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.files import Row, extension_of
from nemo_rl.data.held_out import QuestionHasher, Questions, choose_held_out, stable_hash, unseen_rows
from nemo_rl.data.shapes import DroppedRow, Shapes
from nemo_rl.data.sources import VALIDATION_SPLITS, Source, open_custom, open_source
from nemo_rl.data.tally import Remark, Tally
from nemo_rl.data.task import Example, Task
from nemo_rl.data.template import Template
from nemo_rl.errors import UserError
from nemo_rl.seeds import derive_seed

log = logging.getLogger("nemo_rl")

T = TypeVar("T", Task, Example)
Shape = Callable[[Shapes, Row, str], T]  # a method of `Shapes`

# Why each option does nothing, when nothing has used it.
_UNUSED = {
    "dataset_key": "the training data has no splits",
    "val_dataset_key": "the validation data has no splits",
    "subset": "no data set here has subsets",
    "system_prompt": "every row has its own system message, or is plain text",
    "image_key": "no row has an image in that column",
    "video_key": "no row has a video in that column",
    "prompt_template": "no row has a user's message",
    "choice_answer": "no row has choices and a number as its answer",
    "label_key": "no reply of a row is used",
}


@dataclass(frozen=True)
class Selection:
    """Which sources to read and which split of them, with the config's keys for messages."""

    names: str | list[str]
    name_key: str
    split: str | list[str] | None  # one for all, or one each
    split_key: str
    usual_splits: Sequence[str] = VALIDATION_SPLITS


@dataclass(frozen=True)
class Rows(Generic[T]):
    """The rows that were read, with what is needed to mix them, hold some out and notice a change."""

    table: DiskList[T]
    sources: np.ndarray  # the index of each row's source
    questions: Questions
    contents: np.ndarray  # a hash of each row

    def select(self, indices: Sequence[int] | np.ndarray) -> "Rows[T]":
        chosen = np.asarray(indices, dtype=np.int64)
        return Rows(
            self.table.select(chosen), self.sources[chosen], self.questions.select(chosen), self.contents[chosen]
        )

    def draw(self, count: int | None, seed: int) -> "Rows[T]":
        """Return `count` rows, drawn at random and kept in their order. None takes all."""
        if count is None or count >= len(self.table):
            return self
        generator = random.Random(derive_seed(seed, "max_samples"))
        return self.select(sorted(generator.sample(range(len(self.table)), count)))

    @property
    def fingerprint(self) -> str:
        """A hash of the rows' content and order. Moving or renaming their files leaves it the same."""
        return hashlib.blake2b(self.contents.astype("<i8").tobytes(), digest_size=16).hexdigest()


class Loader(Generic[T]):
    """Reads the data sets of a run, and turns each row into a task or an example with `shape`."""

    def __init__(self, config: DataConfig, seed: int, shape: Shape[T], template: Template | None = None) -> None:
        self._config = config
        self._seed = seed
        self._shape: Shape[T] = shape
        self._shapes = Shapes(config, is_vision_model=bool(template and template.processor))
        self._tokenizer = template and template.tokenizer
        self._used: set[str] = set()  # the options of splits and subsets that took effect

    def load(self) -> tuple[Rows[T], Rows[T]]:
        """Return the training rows and the validation rows, of which there may be none."""
        config = self._config
        assert config.dataset_name
        train = self.read(Selection(config.dataset_name, "data.dataset_name", config.dataset_key, "data.dataset_key"))
        if config.val_fraction:
            is_held = choose_held_out(train.questions, config.val_fraction, self._seed)
            validation = train.select(np.flatnonzero(is_held))
            train = train.select(np.flatnonzero(~is_held))
        else:
            validation = self.read_validation() if config.has_validation else train.select([])
        if config.dataset_weights:
            train = _mix(train, config.dataset_weights, self._seed)
        train = train.draw(config.dataset_cfg.max_samples, self._seed)
        if not config.val_fraction:
            validation = validation.select(unseen_rows(train.questions, validation.questions))
        validation = validation.draw(config.val_max_samples, self._seed)
        self._warn_of_unused_options()
        return train, validation

    def read_validation(self) -> Rows[T]:
        config = self._config
        key = "val_dataset_name" if config.val_dataset_name else "dataset_name"
        return self.read(Selection(getattr(config, key), f"data.{key}", config.val_dataset_key, "data.val_dataset_key"))

    def read(self, selection: Selection) -> Rows[T]:
        """Read the selected sources, one after the other."""
        names = [selection.names] if isinstance(selection.names, str) else selection.names
        splits = selection.split if isinstance(selection.split, list) else [selection.split] * len(names)
        if len(splits) != len(names):
            raise UserError(f"{selection.split_key}: give one split, or one for each of the {len(names)} sources")
        sources = array("q")
        contents = array("q")
        questions = QuestionHasher()

        def records() -> Iterator[T]:
            for index, (name, label) in enumerate(zip(names, _labels(names), strict=True)):
                rows = self._rows(name, selection, splits[index])
                name = readable(name)
                tally = Tally()
                count = 0
                for row in self._shapes.survey(rows):
                    count += 1
                    try:
                        record = self._shape(self._shapes, row, label)
                    except DroppedRow as reason:
                        tally.add(Remark(f"Dropped {{rows}} because {reason}", drops=True), row.location)
                        continue
                    sources.append(index)
                    questions.add(self._shapes.question(row, record))
                    contents.append(stable_hash(record.content))
                    yield record
                if not count:
                    raise UserError(f"{name} is empty: it has no rows")
                tally.report(name, count)
                self._shapes.finish(name)
            if self._shapes.is_vision_model:
                for key in ("image_key", "video_key"):
                    if getattr(self._config, key) and key not in self._shapes.used:
                        raise UserError(f"data.{key} names {getattr(self._config, key)!r}, but {_UNUSED[key]}")

        try:
            return Rows(DiskList(records()), np.asarray(sources), questions.finish(), np.asarray(contents))
        except UserError as error:
            raise UserError(f"{selection.name_key}: {error}") from error

    def _warn_of_unused_options(self) -> None:
        config = self._config
        used = self._used | self._shapes.used
        for key, reason in _UNUSED.items():
            if getattr(config, key) != DataConfig.model_fields[key].default and key not in used:
                log.warning("data.%s has no effect: %s.", key, reason)
        if missing := sorted(self._shapes.never_seen):
            log.warning("data.ignore_columns names %s, which no row has.", ", ".join(missing))
        is_drawn = (
            config.dataset_cfg.max_samples or config.val_max_samples or config.val_fraction or config.dataset_weights
        )
        if config.dataset_cfg.seed is not None and not (is_drawn or config.sampler or config.shuffle):
            log.warning("data.dataset_cfg.seed has no effect: rows are neither drawn nor shuffled.")

    def _rows(self, name: str, selection: Selection, split: str | None) -> Iterable[Row]:
        config = self._config
        source: Source = (
            open_custom(name, config, self._tokenizer) if config.dataset_class else open_source(name, config.subset)
        )
        name = readable(name)
        is_training = selection.split_key == "data.dataset_key"
        if is_training and source.training_refusal and (split == "train" or not source.splits):
            raise UserError(source.training_refusal)
        if not source.splits:
            if (selection.name_key, selection.split_key) == ("data.dataset_name", "data.val_dataset_key"):
                raise UserError(
                    f"{name} has no splits, so data.val_dataset_key would validate on the training rows. Name a "
                    "validation file in data.val_dataset_name, or set data.val_dataset_key=null and data.val_fraction."
                )
            if split and not selection.split_key.startswith("data."):
                log.warning("%s has no effect on %s, which has no splits.", selection.split_key, name)
            return source.rows
        self._used.add(selection.split_key.removeprefix("data."))
        if source.uses_subset:
            self._used.add("subset")
        usual = selection.usual_splits
        split = split or next((known for known in usual if known in source.splits), usual[0])
        if split not in source.splits:
            raise UserError(
                f"{name} has no split {split!r}. Set {selection.split_key} to one of {list(source.splits)}."
            )
        return source.splits[split]


def _labels(names: list[str]) -> list[str]:
    """Return a short name for each source, for its metrics.

    That is the last word of its name. Where two would be equal, the folder is added, and then the position.
    """
    words = []
    for name in names:
        if is_reference(name):
            name = "data"
        path = Path("_", name.removeprefix("generated:").strip("/.") or "_")
        parts = path.with_name(path.name[: len(path.name) - len(extension_of(path.name))] or "_").parts
        words.append([word for part in parts if (word := re.sub(r"[^\w.-]", "", part).strip("._-"))] or ["data"])
    for length in (1, 2):
        labels = ["_".join(parts[-length:]) for parts in words]
        if len(set(labels)) == len(labels):
            return labels
    return [f"{parts[-1]}_{number}" for number, parts in enumerate(words, 1)]


def _mix(rows: Rows[T], weights: list[float], seed: int) -> Rows[T]:
    """Repeat each source's rows by its weight. A weight of 2.5 takes all of them twice, and a random half again."""
    chosen = []
    for source, weight in enumerate(weights):
        indices = np.flatnonzero(rows.sources == source).tolist()
        if not indices:
            continue
        repeats, remainder = divmod(max(1, round(weight * len(indices))), len(indices))
        generator = random.Random(derive_seed(seed, "mix", source))
        chosen += indices * repeats + sorted(generator.sample(indices, remainder))
    return rows.select(chosen)
