"""What the built-in engine has computed of earlier prompts and responses, from which later prompts continue.

The keys and values of a token are in one *cell* of a pool. Sequences that begin alike share those cells.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_rl.models.mixing.interface import StateName
from nemo_rl.models.mixing.prefix_tree import before_the_image, shared_length

_NO_CELLS = np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class CachedSequence:
    """A sequence whose tokens have all been through the model."""

    tokens: np.ndarray
    cells: np.ndarray
    states: dict[StateName, Tensor]  # of the recurrent layers, after its last token
    routes: np.ndarray | None  # the experts of each of its tokens
    hidden: Tensor | None = None  # at its last token, if it was a prompt
    next_position: int = 0  # if it was a prompt. An image may take fewer positions than tokens.


class Match(NamedTuple):
    """The first `length` tokens of a cached sequence."""

    sequence: CachedSequence | None = None
    length: int = 0

    @property
    def cells(self) -> np.ndarray:
        return self.sequence.cells[: self.length] if self.sequence else _NO_CELLS


class PrefixCache:
    """Holds sequences up to a number of tokens and of sequences, and then drops the oldest.

    Attributes:
        most_tokens: The size beyond which the pool grows only for what is being computed.
    """

    def __init__(self, most_tokens: int, most_sequences: int) -> None:
        self.most_tokens = most_tokens
        self._most_sequences = most_sequences
        self._sequences: dict[bytes, CachedSequence] = {}  # by their tokens, the oldest first
        self._sorted: list[bytes] = []
        self._users = np.zeros(0, dtype=np.int32)  # of each cell
        self._num_free = 0
        self._pools: dict[StateName, Tensor] = {}

    def get(self, tokens: np.ndarray) -> CachedSequence | None:
        """Return the sequence with exactly these tokens, if it is cached."""
        return self._sequences.get(tokens.tobytes())

    def longest_shared(self, tokens: np.ndarray) -> Match:
        """Return the most that a cached sequence shares with the tokens. It is one of their neighbours in order."""
        place = bisect_left(self._sorted, tokens.tobytes())
        neighbours = [self._sequences[key] for key in self._sorted[max(0, place - 1) : place + 1]]
        matches = [Match(each, shared_length(each.tokens, tokens)) for each in neighbours]
        return max(matches, key=lambda match: match.length, default=Match())

    def find(self, prompt: np.ndarray) -> Match:
        """Return the longest cached start from which a prompt's other tokens, at least one, can be computed."""
        match = self.longest_shared(prompt[:-1])
        if not (match.sequence and match.sequence.states):
            return Match(match.sequence, before_the_image(prompt, match.length))
        # A recurrent layer's state is known only where a sequence ends. Each try rules out all the longer ones.
        length = match.length
        while length:
            if sequence := self.get(prompt[:length]):
                return Match(sequence, length)
            place = bisect_left(self._sorted, prompt[:length].tobytes())
            length = shared_length(self._sequences[self._sorted[place - 1]].tokens, prompt[:length]) if place else 0
        return Match()

    def cells_of_the_start(self, tokens: np.ndarray, routes: np.ndarray | None) -> np.ndarray:
        """Return the cells that have the first of these tokens already, and were computed with the same experts."""
        sequence, length = self.longest_shared(tokens)
        if length and sequence and sequence.routes is not None and routes is not None:
            per_token = routes[0].size
            length = shared_length(sequence.routes[:length].ravel(), routes.ravel()) // per_token
        return Match(sequence, length).cells

    def hold(self, cells: np.ndarray) -> None:
        """Keep these cells, which are in use already, until they are released."""
        self._users[cells] += 1

    def release(self, cells: np.ndarray) -> None:
        self._users[cells] -= 1
        self._num_free += int((self._users[cells] == 0).sum())

    def allocate(self, count: int) -> np.ndarray:
        """Return so many free cells, which are held until they are released."""
        while self._sequences and len(self._users) - self._num_free + count > self.most_tokens:
            self._drop(next(iter(self._sequences)))
        if count > self._num_free:
            size = len(self._users)
            more = max(count - self._num_free, min(size, self.most_tokens - size))
            self._users = np.pad(self._users, (0, more))
            self._num_free += more
        cells = np.flatnonzero(self._users == 0)[:count]
        self._users[cells] = 1
        self._num_free -= count
        return cells

    def add(self, sequence: CachedSequence) -> None:
        """Store a sequence, whose cells are held."""
        key = sequence.tokens.tobytes()
        self.hold(sequence.cells)
        if key in self._sequences:
            self._drop(key)
        self._sequences[key] = sequence
        insort(self._sorted, key)
        if len(self._sequences) > self._most_sequences:
            self._drop(next(iter(self._sequences)))

    def read(self, name: StateName, cells: Tensor) -> Tensor:
        """Return the keys or values in these cells, as [cells, heads, size]."""
        return self._pools[name].index_select(0, cells)

    def write(self, name: StateName, cells: Tensor, states: Tensor) -> None:
        pool = self._pools.get(name, states[:0])
        if len(pool) < len(self._users):
            pool = torch.cat([pool, pool.new_empty(len(self._users) - len(pool), *pool.shape[1:])])
            self._pools[name] = pool
        pool.index_copy_(0, cells, states.to(pool.dtype))

    @property
    def layers(self) -> list[int]:
        """The layers that have attention."""
        return [layer for layer, kind in self._pools if kind == "keys"]

    def _drop(self, key: bytes) -> None:
        self.release(self._sequences.pop(key).cells)
        del self._sorted[bisect_left(self._sorted, key)]
