"""Keeping the rows of one conversation together, on one side of the line between training and validation.

A row's turns are what the user and the tools said. Rows that begin with the same turns are of one conversation, as
when it was saved after each reply. The exception is a stock opening, such as a greeting or few-shot examples, which
many conversations begin with: there the first turn after it tells them apart. A row that begins with a later
turn of another row is of that conversation too, as when only the last few turns were saved.
"""

import hashlib
import json
import logging
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nemo_rl.errors import UserError
from nemo_rl.seeds import derive_seed

log = logging.getLogger("nemo_rl")

_ENCODER = json.JSONEncoder(sort_keys=True, default=str)


def stable_hash(value: Any) -> int:
    """Return 64 bits that are the same in every process and release."""
    return int.from_bytes(hashlib.blake2b(_ENCODER.encode(value).encode(), digest_size=8).digest(), signed=True)


class Question(NamedTuple):
    """What a row asks, whichever algorithm reads it."""

    whole: Any  # equal for rows with the same prompt
    turns: list[list[Any]]  # at least one, each a message after any system message or picture that precedes it


@dataclass(frozen=True)
class Questions:
    """Hashes of many rows' questions."""

    prompts: np.ndarray  # for each row, of its whole question
    turn_counts: np.ndarray  # for each row
    prefixes: np.ndarray  # row after row: of its first turn, of its first two turns, and so on
    turns: np.ndarray  # row after row: of each turn by itself

    def select(self, rows: np.ndarray) -> "Questions":
        counts = self.turn_counts[rows]
        shifts = _starts(self.turn_counts)[rows] - _starts(counts)
        positions = np.repeat(shifts, counts) + np.arange(counts.sum())
        return Questions(self.prompts[rows], counts, self.prefixes[positions], self.turns[positions])

    def followed_by(self, other: "Questions") -> "Questions":
        return Questions(
            np.concatenate([self.prompts, other.prompts]),
            np.concatenate([self.turn_counts, other.turn_counts]),
            np.concatenate([self.prefixes, other.prefixes]),
            np.concatenate([self.turns, other.turns]),
        )


class QuestionHasher:
    """Makes `Questions` of rows as they are read, without keeping their text."""

    def __init__(self) -> None:
        self._prompts = array("q")
        self._turn_counts = array("q")
        self._prefixes = array("q")
        self._turns = array("q")

    def add(self, question: Question) -> None:
        self._prompts.append(stable_hash(question.whole))
        self._turn_counts.append(len(question.turns))
        prefix = 0
        for turn in question.turns:
            prefix = stable_hash([prefix, turn])
            self._prefixes.append(prefix)
            self._turns.append(stable_hash(turn[-1]))

    def finish(self) -> Questions:
        return Questions(*map(np.asarray, (self._prompts, self._turn_counts, self._prefixes, self._turns)))


def choose_held_out(questions: Questions, fraction: float, seed: int) -> np.ndarray:
    """Return for each row whether it is held out.

    Whole conversations are chosen by a hash, so that more rows or another order change little.
    """
    tree = _PrefixTree(questions)
    conversations = _with_excerpts_joined(tree.conversations(), questions)
    is_only_opening = tree.is_stock[tree.ends]
    keys = np.array([derive_seed(seed, "held out", conversation) for conversation in conversations.tolist()])
    # A row that is nothing but a stock opening lies inside training rows, so it is never held out.
    candidates = np.sort(keys[~is_only_opening])
    count = min(max(1, round(fraction * len(keys))), len(candidates))
    is_held = (keys <= candidates[count - 1]) & ~is_only_opening
    if (is_held | is_only_opening).all():
        raise UserError(
            f"data.val_fraction: holding out {fraction:g} of {len(keys)} rows leaves none to train on. Rows with the "
            "same prompt, or from the same conversation, are held out together."
        )
    return is_held


def unseen_rows(train: Questions, validation: Questions) -> np.ndarray:
    """Return the validation rows that are not trained on. Content decides, which catches a copy or a wide glob."""
    if not len(validation.prompts):
        return np.arange(0)
    is_repeated = np.isin(validation.prompts, train.prompts)
    tree = _PrefixTree(train.followed_by(validation))
    train_nodes, validation_nodes = np.split(tree.nodes, [len(train.prefixes)])
    train_ends, validation_ends = np.split(tree.ends, [len(train.prompts)])
    is_inside_a_row = np.isin(validation_ends, train_nodes) & ~tree.is_stock[validation_ends]
    is_train_end = np.isin(validation_nodes, train_ends) & ~tree.is_stock[validation_nodes]
    continues_a_row = np.logical_or.reduceat(is_train_end, _starts(validation.turn_counts))
    is_shared = (is_inside_a_row | continues_a_row) & ~is_repeated
    total = len(validation.prompts)
    if (is_repeated | is_shared).all():  # as when a run is meant to overfit, or all rows have one prompt
        log.warning("All %d validation prompts are also training prompts: validation shows the fit to those.", total)
        return np.arange(total)
    outcome = "They are left out of validation. Check data.val_dataset_name and data.val_dataset_key."
    if is_repeated.any():
        log.warning("%d of %d validation prompts are also training prompts. %s", is_repeated.sum(), total, outcome)
    if is_shared.any():
        log.warning(
            "%d of %d validation rows share a conversation with training rows. %s", is_shared.sum(), total, outcome
        )
    return np.flatnonzero(~(is_repeated | is_shared))


class _PrefixTree:
    """The rows' turns as a tree, in which rows that begin alike share nodes. Each leaf ends a conversation."""

    def __init__(self, questions: Questions) -> None:
        self._questions = questions
        counts = questions.turn_counts
        distinct, self.nodes = np.unique(questions.prefixes, return_inverse=True)  # a node for each prefix
        last_turns = _starts(counts) + counts - 1
        self.ends = self.nodes[last_turns]  # the node at which each row ends

        is_continued = np.zeros(len(distinct), dtype=bool)
        is_continued[np.delete(self.nodes, last_turns)] = True
        end_nodes, first_rows = np.unique(self.ends, return_index=True)
        is_leaf_row = np.zeros(len(counts), dtype=bool)  # one row for each leaf
        is_leaf_row[first_rows[~is_continued[end_nodes]]] = True

        leaves_below = np.bincount(self.nodes[np.repeat(is_leaf_row, counts)], minlength=len(distinct))
        self.is_stock = leaves_below > _most_branches(int(is_leaf_row.sum()))  # for each node

    def conversations(self) -> np.ndarray:
        """Return for each row a hash that names its conversation."""
        prompts = self._questions.prompts
        counts = self._questions.turn_counts
        starts = _starts(counts)
        stock_turns = np.add.reduceat(self.is_stock[self.nodes].astype(np.int64), starts)
        roots = self.nodes[starts + np.minimum(stock_turns, counts - 1)]  # each row's first turn of its own

        # The hash is that of the shortest row's prompt, which stays the same when later turns are added.
        order = np.lexsort((prompts, counts, roots))
        distinct_roots, shortest = np.unique(roots[order], return_index=True)
        return prompts[order[shortest]][np.searchsorted(distinct_roots, roots)]


def _with_excerpts_joined(conversations: np.ndarray, questions: Questions) -> np.ndarray:
    """Give a row that begins in the middle of a conversation that conversation's hash."""
    parents: dict[int, int] = {}

    def root(conversation: int) -> int:
        while (parent := parents.get(conversation, conversation)) != conversation:
            parents[conversation] = parents.get(parent, parent)  # halves the path for the next search
            conversation = parents[conversation]
        return conversation

    for excerpt, whole in _excerpts(questions):
        first, second = sorted([root(int(conversations[excerpt])), root(int(conversations[whole]))])
        parents[second] = first
    if not parents:
        return conversations
    joined = np.array([root(conversation) for conversation in conversations.tolist()])
    # So large a group is no conversation: rows that use each other as examples can form one.
    _, groups, sizes = np.unique(joined, return_inverse=True, return_counts=True)
    most_rows = max(min(200, len(joined) / 2), len(joined) / 100)
    return np.where(sizes[groups] > most_rows, conversations, joined)


def _excerpts(questions: Questions) -> Iterator[tuple[int, int]]:
    """Yield each row whose first turn is a later turn of other rows, with one of those rows.

    The turn must follow the same turn wherever it occurs, which "Go on." and "Thanks!" do not.
    """
    turns = questions.turns
    starts = _starts(questions.turn_counts)
    is_opening = np.isin(turns, turns[starts])
    is_opening[starts] = False  # leaves the later turns that some row opens with
    positions = np.flatnonzero(is_opening)
    rows = np.searchsorted(starts, positions, side="right") - 1

    row_with: dict[int, int] = {}
    turns_before: dict[int, set[int]] = defaultdict(set)
    for turn, before, row in zip(turns[positions].tolist(), turns[positions - 1].tolist(), rows.tolist(), strict=True):
        row_with.setdefault(turn, row)
        turns_before[turn].add(before)
    for row, turn in enumerate(turns[starts].tolist()):
        if turn in row_with and len(turns_before[turn]) == 1:
            yield row, row_with[turn]


def _most_branches(conversations: int) -> float:
    """Return how many conversations may begin alike and still count as branches of one.

    In doubt they do, because keeping them together leaks nothing. But no group may be much of the data.
    """
    generous = max(50, conversations / 100)
    return max(2, min(generous, conversations / 4))


def _starts(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts) - counts
