"""Gathering rows into packs of about equal tokens, for a run whose batch size counts packs."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Any

import numpy as np

from nemo_rl.data.cache import cached
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.encoding import TokenSequence
from nemo_rl.data.order import RowOrder
from nemo_rl.seeds import derive_seed

# As in TRL. Packs that were chosen from all rows at once would each hold rows of only one length.
_ROWS_PACKED_TOGETHER = 1000


class Packs:
    """The rows of each pack. A row is never split, so one of more than `limit` tokens is a pack of its own.

    With a `seed`, the rows are shuffled first.
    """

    def __init__(self, rows: DiskList[list[TokenSequence]], limit: int, seed: int | None) -> None:
        self._rows, self._starts = cached(rows, "packs", [limit, seed], lambda: _pack_all(rows, limit, seed))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def rows_of(self, pack: int) -> list[int]:
        return self._rows[self._starts[pack] : self._starts[pack + 1]].tolist()


class PackOrder:
    """Gives each step the rows of the packs that `order` chooses. The packs are the same in every epoch."""

    def __init__(self, packs: Packs, order: RowOrder) -> None:
        self._packs = packs
        self._order = order

    @property
    def steps_per_epoch(self) -> int:
        return self._order.steps_per_epoch

    def next_step(self) -> list[int]:
        return [row for pack in self._order.next_step() for row in self._packs.rows_of(pack)]

    def feed_back(self, rewards: list[float]) -> None:
        """Do nothing, since rewards do not change this order."""

    def state_dict(self) -> dict[str, Any]:
        return self._order.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._order.load_state_dict(state)


def _pack_all(rows: DiskList[list[TokenSequence]], limit: int, seed: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' numbers pack after pack, and the start of each pack among them, followed by their end."""
    lengths = np.fromiter((sum(len(sequence.tokens) for sequence in row) for row in rows), np.int64, len(rows))
    order = np.arange(len(rows))
    if seed is not None:
        np.random.RandomState(derive_seed(seed, "packs") % 2**32).shuffle(order)
    packed = []
    sizes = [0]
    for start in range(0, len(order), _ROWS_PACKED_TOGETHER):
        some = order[start : start + _ROWS_PACKED_TOGETHER].tolist()
        for pack in _best_fit_decreasing(some, lengths, limit):
            packed += pack
            sizes.append(len(pack))
    return np.array(packed), np.cumsum(sizes)


def _best_fit_decreasing(rows: Sequence[int], lengths: np.ndarray, limit: int) -> list[list[int]]:
    """Put each row, the longest first, into the fullest pack that has room for it."""
    packs: list[list[int]] = []
    rooms: list[tuple[int, int, int]] = []  # sorted: each pack's free tokens, when it last took a row, and its number
    for turn, row in enumerate(sorted(rows, key=lambda row: -lengths[row])):
        length = int(lengths[row])
        position = bisect_left(rooms, (length,))
        if position < len(rooms):
            free, _, pack = rooms.pop(position)
        else:
            free = limit
            pack = len(packs)
            packs.append([])
        packs[pack].append(row)
        insort(rooms, (free - length, turn, pack))
    return packs
