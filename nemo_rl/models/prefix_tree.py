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
