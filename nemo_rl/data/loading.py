"""The training and validation rows that the `data` section describes."""

import logging
import re
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, Generic

import numpy as np

from nemo_rl.config.data import DataConfig
from nemo_rl.config.objects import readable
from nemo_rl.data.cache import cached, cached_in, folder_of
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.file_rows import DatasetRows, FileRows
from nemo_rl.data.files import RawRow
from nemo_rl.data.loaded import LoadedData, T, choose_rows
from nemo_rl.data.parsing import DroppedRow, RowParser
from nemo_rl.data.questions import QuestionHasher, stable_hash
from nemo_rl.data.selection import Selection, metric_names
from nemo_rl.data.sources import can_be_read_twice, open_custom, open_source
from nemo_rl.data.tally import Remark, Tally
from nemo_rl.data.template import Template
from nemo_rl.errors import UserError

log = logging.getLogger("nemo_rl")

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
        choose = partial(choose_rows, train, named, config, self._seed)
        train_rows, held_rows, named_rows = cached(train.table, "split", settings, choose)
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
            for name, split, metric_name in zip(names, splits, metric_names(names), strict=True):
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
