"""The rows that were read, and the choice of those to train and to validate on."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Generic, TypeVar

import numpy as np

from nemo_rl.config.data import DataConfig
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.held_out import choose_held_out, unseen_rows
from nemo_rl.data.questions import Questions
from nemo_rl.data.task import Example, Task
from nemo_rl.seeds import derive_seed

T = TypeVar("T", Task, Example)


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


def choose_rows(
    train: LoadedData[T], named: LoadedData[T], config: DataConfig, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices of the rows to train on, and of those in `train` and in `named` to validate on."""
    is_held_out = _held_out(train, config, seed)
    held_rows = np.flatnonzero(is_held_out)
    train_rows = np.flatnonzero(~is_held_out)
    if config.dataset_weights:
        train_rows = _mix(train_rows, train.sources[train_rows], config.dataset_weights, seed)
    train_rows = _draw(train_rows, config.dataset_cfg.max_samples, seed)

    # These are positions in the held-out rows followed by the named ones.
    chosen = np.arange(len(held_rows))
    if config.names_validation or isinstance(config.val_fraction, list):  # another source may have the same prompt
        questions = train.questions.select(held_rows).followed_by(named.questions)
        chosen = unseen_rows(train.questions.select(train_rows), questions)
    chosen = _draw(chosen, config.val_max_samples, seed)
    is_named = chosen >= len(held_rows)
    return train_rows, held_rows[chosen[~is_named]], chosen[is_named] - len(held_rows)


def _held_out(train: LoadedData[T], config: DataConfig, seed: int) -> np.ndarray:
    """Return for each training row whether `data.val_fraction` holds it out."""
    fractions = config.val_fraction or []
    if not isinstance(fractions, list):
        return choose_held_out(train.questions, fractions, seed)
    is_held_out = np.zeros(len(train.table), dtype=bool)
    for source, fraction in enumerate(fractions):
        rows = np.flatnonzero(train.sources == source)
        if fraction and len(rows):
            is_held_out[rows] = choose_held_out(train.questions.select(rows), fraction, seed)
    return is_held_out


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
