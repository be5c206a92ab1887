"""The training and validation rows that the `data` section describes."""

import hashlib
import logging
import random
import re
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from nemo_rl.config.data import DataConfig
from nemo_rl.config.objects import is_reference, readable
from nemo_rl.data.cache import cached, cached_in, folder_of
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.file_rows import DatasetRows, FileRows
from nemo_rl.data.files import RawRow
from nemo_rl.data.held_out import choose_held_out, unseen_rows
from nemo_rl.data.parsing import DroppedRow, RowParser
from nemo_rl.data.questions import QuestionHasher, Questions, stable_hash
from nemo_rl.data.sources import can_be_read_twice, open_custom, open_source
from nemo_rl.data.splits import VALIDATION_SPLITS, stem_of
from nemo_rl.data.tally import Remark, Tally
from nemo_rl.data.task import Example, Task
from nemo_rl.data.template import Template
from nemo_rl.errors import UserError
from nemo_rl.seeds import derive_seed

log = logging.getLogger("nemo_rl")

T = TypeVar("T", Task, Example)
Shape = Callable[[RowParser, RawRow, str], T]  # a method of `RowParser`, such as `task` or `pair`

_SLICED_SPLIT = re.compile(r"(.+)\[(-?\d{1,18})?:(-?\d{1,18})?\]")
# Why each option does nothing, when nothing has used it.
_WHY_UNUSED = {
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
# The options that choose among the parsed rows.
_CHOOSING = {"val_fraction", "val_max_samples", "dataset_weights"}
# The options that cannot change what a source's rows are parsed into. Any other is part of the key in the cache.
_NOT_PARSING = {
    # These decide which rows there are, and the key has the rows themselves.
    *("dataset_name", "dataset_key", "val_dataset_name", "val_dataset_key", "dataset_class", "dataset_kwargs"),
    *_CHOOSING,
    *("dataset_cfg", "tokenization", "max_prompt_length", "overlong_prompts"),
    *("dataset_shares", "shuffle", "sampler", "sampler_kwargs", "drop_last"),
    *("num_workers", "cache_dir", "prefetch_factor", "pin_memory"),
}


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


@dataclass(frozen=True)
class LoadedData(Generic[T]):
    """The rows that were read, with what is needed to mix them, hold some out and notice a change."""

    table: DiskList[T]  # the tasks or the examples
    sources: np.ndarray  # the index of each row's source
    questions: Questions
    contents: np.ndarray  # a hash of each row

    def select(self, indices: Sequence[int] | np.ndarray) -> "LoadedData[T]":
        """Return the rows at these indices, which may repeat."""
        chosen = np.asarray(indices, dtype=np.int64)
        table = self.table.select(chosen)
        if table is self.table:
            return self
        return LoadedData(table, self.sources[chosen], self.questions.select(chosen), self.contents[chosen])

    def followed_by(self, other: "LoadedData[T]") -> "LoadedData[T]":
        """Return these rows and then the other's, whose sources are numbered after these."""
        if not (self.table and other.table):
            return self if self.table else other
        return LoadedData(
            DiskList(chain(self.table, other.table), self.table.cache_folder),
            np.concatenate([self.sources, other.sources + self.sources.max() + 1]),
            self.questions.followed_by(other.questions),
            np.concatenate([self.contents, other.contents]),
        )

    def draw(self, count: int | None, seed: int) -> "LoadedData[T]":
        """Return `count` rows, drawn at random and kept in their order. None takes all."""
        return self.select(_draw(np.arange(len(self.table)), count, seed))

    @property
    def fingerprint(self) -> str:
        """A hash of the rows' content and order. Moving or renaming their files leaves it the same."""
        return hashlib.blake2b(self.contents.astype("<i8").tobytes(), digest_size=16).hexdigest()


@dataclass(frozen=True)
class _OpenSource:
    """One source of a selection, ready to be parsed."""

    name: str  # for messages
    metric_name: str
    rows: Iterable[RawRow]


class Loader(Generic[T]):
    """Reads the data sets of a run, and turns each row into a task or an example with `shape`."""

    def __init__(
        self,
        config: DataConfig,
        seed: int,
        shape: Shape[T],
        template: Template | None = None,
        hint_columns: Sequence[str] = (),
    ) -> None:
        self._config = config
        self._hint_columns = list(hint_columns)
        self._seed = seed
        self._parse_row: Shape[T] = shape
        self._why_no_images = template.why_no_images if template else None
        self._is_vision_model = bool(template and template.processor)
        self._parser = self._new_parser()
        self._tokenizer = template.tokenizer if template else None
        self._cache_folder = folder_of(config)
        self._used_options: set[str] = set()  # the options of splits and subsets that took effect

    def load(self) -> tuple[LoadedData[T], LoadedData[T]]:
        """Return the training rows and the validation rows, of which there may be none."""
        config = self._config
        if config.names_validation:
            train, named = self._read_all(Selection.training(config), Selection.validation(config))
        else:
            train = self.read(Selection.training(config))
            named = train.select([])
        settings = [
            named.table.digest,
            self._parsing_settings(),  # which decide each row's question
            np.bincount(train.sources).tolist(),
            config.model_dump(mode="json", include=_CHOOSING),
            config.dataset_cfg.max_samples,
            self._seed,
        ]
        train_rows, held_rows, named_rows = cached(train.table, "split", settings, lambda: self._choose(train, named))
        self._warn_of_unused_options()
        return train.select(train_rows), train.select(held_rows).followed_by(named.select(named_rows))

    def has_media(self, selection: Selection) -> bool:
        """Look through the selected sources until a row has an image or a video.

        A source that can be read only once is left alone. Whatever is wrong with one is reported when it is read.
        """
        with suppress(UserError), _without_log():
            for name, split in selection.sources():
                if can_be_read_twice(name) and self._any_has_media(self._open(name, selection, split)):
                    return True
        return False

    def read(self, selection: Selection) -> LoadedData[T]:
        """Read the selected sources, one after the other."""
        (rows,) = self._read_all(selection)
        return rows

    def _new_parser(self) -> RowParser:
        return RowParser(self._config, self._is_vision_model, self._why_no_images, self._hint_columns)

    def _parsing_settings(self) -> Any:
        """Return all that decides what a row is parsed into."""
        options = self._config.model_dump(mode="json", exclude=_NOT_PARSING)
        return [self._parse_row.__qualname__, options, self._is_vision_model, self._why_no_images, self._hint_columns]

    def _any_has_media(self, rows: Iterable[RawRow]) -> bool:
        def search() -> bool:
            return any(map(self._parser.has_media, rows))

        if not self._is_known_by_its_files(rows):
            return search()
        return cached_in(self._cache_folder, "media", lambda: [_contents(rows), self._parsing_settings()], search)

    def _choose(self, train: LoadedData[T], named: LoadedData[T]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the indices of the rows to train on, and of those in `train` and in `named` to validate on."""
        config = self._config
        is_held_out = self._held_out(train)
        held_rows = np.flatnonzero(is_held_out)
        train_rows = np.flatnonzero(~is_held_out)
        if config.dataset_weights:
            train_rows = _mix(train_rows, train.sources[train_rows], config.dataset_weights, self._seed)
        train_rows = _draw(train_rows, config.dataset_cfg.max_samples, self._seed)

        # These are positions in the held-out rows followed by the named ones.
        chosen = np.arange(len(held_rows))
        if config.names_validation or isinstance(config.val_fraction, list):  # another source may have the same prompt
            questions = train.questions.select(held_rows).followed_by(named.questions)
            chosen = unseen_rows(train.questions.select(train_rows), questions)
        chosen = _draw(chosen, config.val_max_samples, self._seed)
        is_named = chosen >= len(held_rows)
        return train_rows, held_rows[chosen[~is_named]], chosen[is_named] - len(held_rows)

    def _held_out(self, train: LoadedData[T]) -> np.ndarray:
        """Return for each training row whether `data.val_fraction` holds it out."""
        fractions = self._config.val_fraction or []
        if not isinstance(fractions, list):
            return choose_held_out(train.questions, fractions, self._seed)
        is_held_out = np.zeros(len(train.table), dtype=bool)
        for source, fraction in enumerate(fractions):
            rows = np.flatnonzero(train.sources == source)
            if fraction and len(rows):
                is_held_out[rows] = choose_held_out(train.questions.select(rows), fraction, self._seed)
        return is_held_out

    def _read_all(self, *selections: Selection) -> list[LoadedData[T]]:
        """Return the rows of each selection.

        They are cached together, because the training rows can settle how a validation row's answer is read.
        """
        opened = [self._open_all(selection) for selection in selections]

        def parse() -> tuple[list[LoadedData[T]], set[str], set[str]]:
            parts = list(map(self._parse_all, selections, opened))
            return parts, self._parser.used_options, self._parser.unseen_ignored_columns

        if self._is_vision_model:  # its rows name other files, whose pixels have to be read into this process
            return parse()[0]

        def inputs() -> Any:
            contents = [[[own.name, own.metric_name, _contents(own.rows)] for own in sources] for sources in opened]
            return [contents, self._parsing_settings()]

        parts, used_options, unseen_columns = cached_in(self._cache_folder, "rows", inputs, parse)
        self._parser.used_options |= used_options
        self._parser.unseen_ignored_columns &= unseen_columns
        return parts

    def _open_all(self, selection: Selection) -> list[_OpenSource]:
        names, splits = zip(*selection.sources(), strict=True)
        sources = []
        with _blaming(selection):
            for name, split, metric_name in zip(names, splits, _metric_names(names), strict=True):
                rows = self._open(name, selection, split)
                if not (self._is_vision_model or self._is_known_by_its_files(rows)):
                    rows = self._take_rows(rows)
                sources.append(_OpenSource(readable(name), metric_name, rows))
        return sources

    def _is_known_by_its_files(self, rows: Iterable[RawRow]) -> bool:
        """Whether to hash a source's files in place of its rows. A trial on a few rows must not read all the files."""
        return isinstance(rows, FileRows | DatasetRows) and not self._config.read_limit and rows.is_only_files()

    def _take_rows(self, rows: Iterable[RawRow]) -> DiskList[RawRow]:
        """Take the rows of a source that only they can identify. The user's reader, for one, may read anything."""
        remaining = islice(rows, self._config.read_limit)
        first = list(islice(remaining, 1))
        for row in first:
            self._try_parsing(replace(row))  # a copy, because what parsing notes on a row would change its digest
        return DiskList(chain(first, remaining))

    def _try_parsing(self, row: RawRow) -> None:
        """Refuse a source's first row if it is of the wrong kind, so that the error does not wait for the rest."""
        parser = self._new_parser()
        if not parser.has_choices(row):
            with suppress(DroppedRow), _without_log():
                self._parse_row(parser, next(parser.survey([row])), "")

    def _parse_all(self, selection: Selection, opened: list[_OpenSource]) -> LoadedData[T]:
        sources = array("q")
        contents = array("q")
        questions = QuestionHasher()

        def records() -> Iterator[T]:
            for index, source in enumerate(opened):
                rows = islice(source.rows, self._config.read_limit)
                for row, record in self._parse(rows, source.name, source.metric_name):
                    sources.append(index)
                    questions.add(self._parser.question(row, record))
                    contents.append(stable_hash(record.content))
                    yield record

        with _blaming(selection):
            table = DiskList(records(), self._cache_folder)
            self._check_media_keys()
        return LoadedData(table, np.asarray(sources), questions.finish(), np.asarray(contents))

    def _parse(self, rows: Iterable[RawRow], name: str, metric_name: str) -> Iterator[tuple[RawRow, T]]:
        """Yield each usable row of one source with its task or example, and then report the rows that were dropped."""
        tally = Tally()
        count = 0
        for row in self._parser.survey(rows):
            count += 1
            try:
                record = self._parse_row(self._parser, row, metric_name)
            except DroppedRow as reason:
                tally.add(Remark(f"Dropped {{rows}} because {reason}", drops=True), row.location)
                continue
            yield row, record
        if not count:
            raise UserError(f"{name} is empty: it has no rows")
        tally.report(name, count)
        self._parser.finish(name)

    def _check_media_keys(self) -> None:
        """Refuse `data.image_key` or `data.video_key` if no row has had anything in that column."""
        if not self._parser.is_vision_model:
            return
        for key in ("image_key", "video_key"):
            column = getattr(self._config, key)
            if column and key not in self._parser.used_options:
                raise UserError(f"data.{key} names {column!r}, but {_WHY_UNUSED[key]}")

    def _warn_of_unused_options(self) -> None:
        """Warn of each `data` option that is set and has had no effect on any row."""
        config = self._config
        used = self._used_options | self._parser.used_options
        for key, reason in _WHY_UNUSED.items():
            if getattr(config, key) != DataConfig.model_fields[key].default and key not in used:
                log.warning("data.%s has no effect: %s.", key, reason)
        if missing := sorted(self._parser.unseen_ignored_columns):
            log.warning("data.ignore_columns names %s, which no row has.", ", ".join(missing))
        is_drawn = (
            config.dataset_cfg.max_samples or config.val_max_samples or config.val_fraction or config.dataset_weights
        )
        if config.dataset_cfg.seed is not None and not (is_drawn or config.sampler or config.shuffle):
            log.warning("data.dataset_cfg.seed has no effect: rows are neither drawn nor shuffled.")

    def _open(self, name: str, selection: Selection, split: str | None) -> Iterable[RawRow]:
        """Open one source, and return the rows that a split names. It may end in a slice, as `train[:100]` does."""
        sliced = _SLICED_SPLIT.fullmatch(split or "")
        if not sliced:
            return self._open_split(name, selection, split)
        rows = self._open_split(name, selection, sliced[1], is_sliced=True)
        self._used_options.add(selection.split_key.removeprefix("data."))
        start, stop = (int(bound) if bound else None for bound in sliced.groups()[1:])
        if min(start or 0, stop or 0) < 0:  # counted from the end
            rows = DiskList(rows)
            start, stop, _ = slice(start, stop).indices(len(rows))
        return islice(rows, start, stop)

    def _open_split(
        self, name: str, selection: Selection, split: str | None, *, is_sliced: bool = False
    ) -> Iterable[RawRow]:
        """Open one source, and return the rows of the split that was asked for, or else of the first usual one."""
        config = self._config
        if config.dataset_class:
            source = open_custom(name, config, self._tokenizer)
        else:
            source = open_source(name, config.subset)
        name = readable(name)
        is_training = selection.split_key == "data.dataset_key"
        if is_training and source.training_refusal and (split == "train" or not source.splits):
            raise UserError(source.training_refusal)

        if not source.splits:
            if is_sliced:
                return source.rows
            if selection.name_key == "data.dataset_name" and selection.split_key == "data.val_dataset_key":
                raise UserError(
                    f"{name} has no splits, so data.val_dataset_key would validate on the training rows. Name a "
                    "validation file in data.val_dataset_name, or set data.val_dataset_key=null and data.val_fraction."
                )
            if split and not selection.split_key.startswith("data."):  # `_warn_of_unused_options` covers `data`
                log.warning("%s has no effect on %s, which has no splits.", selection.split_key, name)
            return source.rows

        self._used_options.add(selection.split_key.removeprefix("data."))
        if source.uses_subset:
            self._used_options.add("subset")
        if not split:
            present = [usual for usual in selection.usual_splits if usual in source.splits]
            split = present[0] if present else selection.usual_splits[0]
        if split not in source.splits:
            raise UserError(
                f"{name} has no split {split!r}. Set {selection.split_key} to one of {list(source.splits)}."
            )
        return source.splits[split]


def _contents(rows: Iterable[RawRow]) -> Any:
    """Return what identifies a source's rows in the cache."""
    if isinstance(rows, DiskList):
        return rows.digest
    assert isinstance(rows, FileRows | DatasetRows)
    return rows.contents()


@contextmanager
def _blaming(selection: Selection) -> Iterator[None]:
    """Put the key of the selection's sources before the message of an error in the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{selection.name_key}: {error}") from error


@contextmanager
def _without_log() -> Iterator[None]:
    """Drop what this thread logs within the block."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        log.removeFilter(is_of_another_thread)


def _metric_names(names: Sequence[str]) -> list[str]:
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


def _draw(rows: np.ndarray, count: int | None, seed: int) -> np.ndarray:
    """Return `count` of these indices, drawn at random and kept in their order. None takes all."""
    if count is None or count >= len(rows):
        return rows
    generator = random.Random(derive_seed(seed, "max_samples"))
    return rows[sorted(generator.sample(range(len(rows)), count))]


def _mix(rows: np.ndarray, sources: np.ndarray, weights: list[float], seed: int) -> np.ndarray:
    """Repeat each source's rows by its weight. A weight of 2.5 takes all of them twice, and a random half again."""
    chosen = []
    for source, weight in enumerate(weights):
        indices = rows[sources == source].tolist()
        if not indices:
            continue
        repeats, remainder = divmod(max(1, round(weight * len(indices))), len(indices))
        generator = random.Random(derive_seed(seed, "mix", source))
        chosen += indices * repeats + sorted(generator.sample(indices, remainder))
    return np.array(chosen, dtype=np.int64)
