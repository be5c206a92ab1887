"""Choosing validation rows so that no prompt or conversation is in both the training and the validation data.

A row's turns are what the user and the tools said. Rows that begin with the same turns are of one conversation, as
when it was saved after each reply. The exception is a stock opening, such as a greeting or few-shot examples, which
many conversations begin with: there the first turn after it tells them apart. A row that begins with a later
turn of another row is of that conversation too, as when only the last few turns were saved.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nemo_rl.data.questions import Questions, start_offsets
from nemo_rl.errors import UserError
from nemo_rl.seeds import derive_seed

log = logging.getLogger("nemo_rl")


def choose_held_out(questions: Questions, fraction: float, seed: int) -> np.ndarray:
    """Return for each row whether it is held out. A `fraction` above 1 is a number of rows.

    Whole conversations are chosen by a hash, so that more rows or another order change little.
    """
    tree = _PrefixTree(questions)
    conversations = _with_excerpts_joined(tree.conversations(), questions)
    is_only_opening = tree.is_stock[tree.ends]
    keys = np.array([derive_seed(seed, "held out", conversation) for conversation in conversations.tolist()])
    # A row that is nothing but a stock opening lies inside training rows, so it is never held out.
    candidates = np.sort(keys[~is_only_opening])
    wanted = fraction if fraction > 1 else fraction * len(keys)
    count = min(max(1, round(wanted)), len(candidates))
    is_held_out = (keys <= candidates[count - 1]) & ~is_only_opening
    if (is_held_out | is_only_opening).all():
        raise UserError(
            f"data.val_fraction: holding out {fraction:g} of {len(keys)} rows leaves none to train on. Rows with the "
            "same prompt, or from the same conversation, are held out together."
        )
    return is_held_out


def unseen_rows(train: Questions, validation: Questions) -> np.ndarray:
    """Return the indices of the validation rows that share no prompt or conversation with the training rows.

    Rows are compared by content, which catches a copied file or too wide a glob. If no row would be left, all are
    kept, with a warning.
    """
    if not len(validation.prompts):
        return np.arange(0)
    is_repeated = np.isin(validation.prompts, train.prompts)
    tree = _PrefixTree(train.followed_by(validation))
    train_nodes, validation_nodes = np.split(tree.nodes, [len(train.prefixes)])
    train_ends, validation_ends = np.split(tree.ends, [len(train.prompts)])
    is_inside_a_row = np.isin(validation_ends, train_nodes) & ~tree.is_stock[validation_ends]
    is_train_end = np.isin(validation_nodes, train_ends) & ~tree.is_stock[validation_nodes]
    continues_a_row = np.logical_or.reduceat(is_train_end, start_offsets(validation.turn_counts))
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
        last_turns = start_offsets(counts) + counts - 1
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
        starts = start_offsets(counts)
        stock_turns = np.add.reduceat(self.is_stock[self.nodes].astype(np.int64), starts)
        roots = self.nodes[starts + np.minimum(stock_turns, counts - 1)]  # each row's first turn of its own

        # The hash is that of the shortest row's prompt, which stays the same when later turns are added.
        order = np.lexsort((prompts, counts, roots))
        distinct_roots, shortest = np.unique(roots[order], return_index=True)
        return prompts[order[shortest]][np.searchsorted(distinct_roots, roots)]


def _with_excerpts_joined(conversations: np.ndarray, questions: Questions) -> np.ndarray:
    """Give a row that begins in the middle of a conversation that conversation's hash."""
    parents: dict[int, int] = {}  # a union-find forest of the conversations' hashes

    def root(conversation: int) -> int:
        while (parent := parents.get(conversation, conversation)) != conversation:
            parents[conversation] = parents.get(parent, parent)  # halves the path for the next search
            conversation = parents[conversation]
        return conversation

    for excerpt, whole in _excerpts(questions):
        first, second = sorted([root(int(conversations[excerpt])), root(int(conversations[whole]))])
        parents[second] = first  # the smaller hash names the joined conversation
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
    starts = start_offsets(questions.turn_counts)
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
