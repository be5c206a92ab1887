"""Packing sequences into one row in which every shared prefix is stored once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def walk(sequences: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Yield (index, number of tokens shared with the previous sequence) for the sequences, in depth-first order."""
    previous = np.empty(0, dtype=np.int64)
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
        sequence = sequences[index]
        overlap = min(len(previous), len(sequence))
        differing = np.flatnonzero(previous[:overlap] != sequence[:overlap])
        yield index, int(differing[0]) if len(differing) else overlap
        previous = sequence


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
    """

    tokens: Tensor
    positions: Tensor
    paths: list[Tensor]  # for each sequence, where its tokens lie in the row
    branches: list[tuple[int, int]]  # (sequence, length), in the row's order

    @classmethod
    def of(cls, sequences: Sequence[Tensor], keys: Sequence[Tensor] | None = None) -> "PrefixTree":
        """Pack these sequences. With `keys`, they share only as much as their keys do."""
        paths = [torch.empty(0, dtype=torch.int64)] * len(sequences)
        path = paths[0]
        size = 0
        tokens = []
        positions = []
        branches = []
        for index, shared in walk([sequence.numpy() for sequence in keys or sequences]):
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
        size = len(self.tokens)
        count = -len(self.tokens) % multiple
        if not count:
            return self
        steps = torch.arange(count)
        tokens = torch.cat([self.tokens, 0 * steps])
        positions = torch.cat([self.positions, steps])
        return PrefixTree(tokens, positions, [*self.paths, size + steps], [*self.branches, (len(self.paths), count)])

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
