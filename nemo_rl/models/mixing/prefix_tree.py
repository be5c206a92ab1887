"""Packing sequences into one row in which every shared prefix is stored once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_NOT_KNOWN = 1 << 62  # flipped in the key of a token that has to be computed


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the common prefix of two sequences."""
    overlap = min(len(first), len(second))
    differs = first[:overlap] != second[:overlap]
    return int(differs.argmax()) if differs.any() else overlap


def before_the_image(tokens: np.ndarray, length: int) -> int:
    """Shorten a prefix that would end inside an image, whose patches are a run of one negative token id."""
    if 0 < length < len(tokens) and tokens[length] < 0:
        others = np.flatnonzero(tokens[:length] != tokens[length])
        return int(others[-1]) + 1 if len(others) else 0
    return length


def walk(sequences: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Yield (index, number of tokens shared with the previous sequence) for the sequences, in depth-first order."""
    previous = np.empty(0, dtype=np.int64)
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
        yield index, shared_length(previous, sequences[index])
        previous = sequences[index]


class Segment(NamedTuple):
    """Consecutive tokens of a row, at none of which but the last a sequence ends or branches."""

    start: int
    stop: int
    parent: int  # the index in the previous level of the segment that this one continues, or -1 in the first level


@dataclass(frozen=True)
class PrefixTree:
    """Sequences packed into one row, as a depth-first walk of their trie.

    The row is a series of branches. A branch is the part of a sequence that it does not share with an earlier one. For
    example, [1, 2, 3] and [1, 2, 4] give the tokens [1, 2, 3, 4], the positions [0, 1, 2, 2], and the paths [0, 1, 2]
    and [0, 1, 3].

    If an earlier pass has computed the sequences' first tokens, those are *known*, and the row leaves them out.
    """

    tokens: Tensor
    positions: Tensor
    paths: list[Tensor]  # for each sequence, where its tokens lie in the row
    branches: list[tuple[int, int]]  # (sequence, length), in the row's order
    _with_known: "tuple[PrefixTree, Tensor] | None" = None

    @property
    def whole(self) -> "PrefixTree":
        """The tree that includes the known tokens."""
        return self._with_known[0] if self._with_known else self

    @property
    def places(self) -> Tensor:
        """The index in `whole` of each of the row's tokens."""
        return self._with_known[1] if self._with_known else torch.arange(len(self.tokens))

    @classmethod
    def of(
        cls, sequences: Sequence[Tensor], keys: Sequence[Tensor] | None = None, known: Sequence[int] = ()
    ) -> "PrefixTree":
        """Pack these sequences. With `keys`, they share only as much as their keys do.

        `known` has each sequence's number of known tokens, which must leave it at least one.
        """
        if not any(known):
            return cls._packed(sequences, keys or sequences)
        # A recurrence has to run a token for one sequence even if it is known for another, so those are not shared.
        marked = [
            torch.cat([own[:count].long(), own[count:].long() ^ _NOT_KNOWN])
            for own, count in zip(keys or sequences, known, strict=True)
        ]
        whole = cls._packed(sequences, marked)
        paths = [path[count:] for path, count in zip(whole.paths, known, strict=True)]
        places = torch.cat(paths).unique()
        return cls(
            whole.tokens[places],
            whole.positions[places],
            [torch.searchsorted(places, path) for path in paths],
            [(sequence, min(length, len(paths[sequence]))) for sequence, length in whole.branches],
            (whole, places),
        )

    @classmethod
    def _packed(cls, sequences: Sequence[Tensor], keys: Sequence[Tensor]) -> "PrefixTree":
        paths = [torch.empty(0, dtype=torch.int64)] * len(sequences)
        path = paths[0]
        size = 0
        tokens = []
        positions = []
        branches = []
        for index, shared in walk([sequence.numpy() for sequence in keys]):
            length = len(sequences[index]) - shared
            paths[index] = path = torch.cat([path[:shared], torch.arange(size, size + length)])
            size += length
            if length:
                tokens.append(sequences[index][shared:])
                positions.append(torch.arange(shared, shared + length))
                branches.append((index, length))
        return cls(torch.cat(tokens), torch.cat(positions), paths, branches)

    def padded(self, multiple: int) -> "PrefixTree":
        """Return the tree padded to a multiple of `multiple` tokens, with an extra sequence that shares nothing."""
        count = -len(self.tokens) % multiple
        return self._with_sequence_of_zeros(count) if count else self

    def _with_sequence_of_zeros(self, length: int) -> "PrefixTree":
        steps = torch.arange(length)
        with_known = None
        if self._with_known:
            whole, places = self._with_known
            with_known = whole._with_sequence_of_zeros(length), torch.cat([places, len(whole.tokens) + steps])
        return PrefixTree(
            torch.cat([self.tokens, 0 * steps]),
            torch.cat([self.positions, steps]),
            [*self.paths, len(self.tokens) + steps],
            [*self.branches, (len(self.paths), length)],
            with_known,
        )

    def roots(self) -> list[int]:
        """Return a sequence for each branch that continues no other, in the row's order."""
        return [sequence for sequence, length in self.branches if length == len(self.paths[sequence])]

    def ends(self) -> Tensor:
        """Return for each token the index of the last token that attends to it. All tokens between them do so too."""
        ends = torch.empty_like(self.tokens)
        for sequence, _ in self.branches:
            ends[self.paths[sequence]] = self.paths[sequence][-1]
        return ends

    def image_ends(self) -> Tensor:
        """Return for each patch the index of the last patch of its image, and for any other token its own index.

        An image's patches are a run of one negative token id, inside which no sequence ends or branches.
        """
        is_continued = (self.tokens[:-1] < 0) & (self.tokens[:-1] == self.tokens[1:])
        last_tokens = F.pad(~is_continued, (0, 1), value=True).nonzero()[:, 0]
        return last_tokens[torch.searchsorted(last_tokens, torch.arange(len(self.tokens)))]

    def levels(self, longest: int | None = None) -> list[list[Segment]]:
        """Cut the row into segments of at most `longest` tokens, and group them by their depth in the tree.

        A recurrence can run all segments of a level at once, each from the state that its parent has left.
        """
        previous_token = {}  # for the first token of each branch
        for sequence, length in self.branches:
            path = self.paths[sequence]
            previous_token[int(path[-length])] = int(path[-length - 1]) if len(path) > length else -1
        last_tokens = [*previous_token.values(), *(int(path[-1]) for path in self.paths)]
        cuts = sorted({*previous_token, *(token + 1 for token in last_tokens)})

        levels: list[list[Segment]] = []
        ending_at = {-1: (-1, -1)}  # the level and the index of the segment that ends at a token
        for first, stop in pairwise(cuts):
            for start, end in pairwise([*range(first, stop, longest or stop), stop]):
                level, parent = ending_at[previous_token.get(start, start - 1)]
                if level + 1 == len(levels):
                    levels.append([])
                ending_at[end - 1] = level + 1, len(levels[level + 1])
                levels[level + 1].append(Segment(start, end, parent))
        return levels
