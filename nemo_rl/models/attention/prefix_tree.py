"""Sequences laid out in one row, with every shared prefix stored once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


def walk(sequences: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Visit sequences in depth-first order, as (index, tokens shared with the one before)."""
    previous = np.empty(0, dtype=np.int64)
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
        sequence = sequences[index]
        overlap = min(len(previous), len(sequence))
        differing = np.flatnonzero(previous[:overlap] != sequence[:overlap])
        yield index, int(differing[0]) if len(differing) else overlap
        previous = sequence


@dataclass(frozen=True)
class PrefixTree:
    """The row is a series of branches. Each is the end of a sequence, from where it leaves those before it."""

    tokens: Tensor
    positions: Tensor
    paths: list[Tensor]  # for each sequence, where its tokens lie in the row
    branches: list[tuple[int, int]]  # (sequence, length), in the row's order

    @classmethod
    def of(cls, sequences: Sequence[Tensor]) -> "PrefixTree":
        paths = [torch.empty(0, dtype=torch.int64)] * len(sequences)
        path, size = paths[0], 0
        tokens, positions, branches = [], [], []
        for index, shared in walk([sequence.numpy() for sequence in sequences]):
            length = len(sequences[index]) - shared
            paths[index] = path = torch.cat([path[:shared], torch.arange(size, size + length)])
            size += length
            if length:
                tokens.append(sequences[index][shared:])
                positions.append(torch.arange(shared, shared + length))
                branches.append((index, length))
        return cls(torch.cat(tokens), torch.cat(positions), paths, branches)

    def padded(self, multiple: int) -> "PrefixTree":
        """With one more sequence, which shares nothing, so that the row divides among ranks."""
        size, count = len(self.tokens), -len(self.tokens) % multiple
        if not count:
            return self
        steps = torch.arange(count)
        tokens, positions = torch.cat([self.tokens, 0 * steps]), torch.cat([self.positions, steps])
        return PrefixTree(tokens, positions, [*self.paths, size + steps], [*self.branches, (len(self.paths), count)])

    def ends(self) -> Tensor:
        """For each token, the last in the row that sees it. So do all between the two, as the order is depth-first."""
        ends = torch.empty_like(self.tokens)
        for sequence, _ in self.branches:
            ends[self.paths[sequence]] = self.paths[sequence][-1]
        return ends
