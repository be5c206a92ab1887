"""Splitting a batch into micro-batches and assigning them to data-parallel ranks."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from nemo_rl.batch import Batch
from nemo_rl.models.mixing.prefix_tree import walk
from nemo_rl.models.policy.sharing import sharing_keys


@dataclass(frozen=True)
class Budget:
    """The size limit of one micro-batch."""

    limit: int
    unit: Literal["tokens", "samples"] = "tokens"
    ample: int | None = None  # a size beyond which packing more groups together is no faster


class _Piece(NamedTuple):
    """Samples that run together, and their number of tokens with shared prefixes counted once."""

    samples: list[int]
    tokens: int


def plan(
    batch: Batch,
    ranks: int,
    budget: Budget,
    *,
    only: Iterable[int] | None = None,
    packed: bool = True,
    whole_groups: bool = False,
) -> list[list[list[int]]]:
    """Return the sample indices of each micro-batch of each rank.

    All ranks get the same number of micro-batches, of about equal cost. A group stays together so that its prompt is
    computed once, unless it exceeds the budget or a rank would be idle. With `whole_groups` it stays together even
    then. `only` limits the plan to some of the samples.
    """
    samples = list(range(len(batch)) if only is None else only)
    if not packed and budget.unit == "tokens":  # rows are padded to the longest
        budget = Budget(max(1, budget.limit // int(batch.lengths[samples].max())), "samples")
    sequences = [keys.numpy() for keys in sharing_keys(batch)]
    largest_piece = Budget(len(batch), "samples") if whole_groups else budget
    pieces = [piece for group in batch.groups(samples) for piece in _split_group(group, sequences, largest_piece)]
    # Halve the largest piece until every rank has work.
    while len(pieces) < min(ranks, len(samples)) and not whole_groups:
        largest = max(pieces, key=lambda piece: (len(piece.samples) > 1, piece.tokens))
        pieces.remove(largest)
        pieces += _split_group(largest.samples, sequences, Budget(math.ceil(len(largest.samples) / 2), "samples"))

    # Find a number of rounds (micro-batches per rank) into which the pieces fit.
    budget = Budget(budget.ample or budget.limit, budget.unit)
    rounds = math.ceil(sum(_size(piece, budget) for piece in pieces) / (budget.limit * ranks))
    while (bins := _pack_into_bins(pieces, rounds * ranks, budget)) is None:
        rounds += 1 + rounds // 32
    # Ranks wait for each other in every round, so a round is made of bins of about the same cost.
    bins.sort(key=lambda piece: -piece.tokens)
    used = math.ceil(sum(bool(piece.samples) for piece in bins) / ranks) * ranks
    return [[piece.samples for piece in bins[rank:used:ranks]] for rank in range(ranks)]


def _size(piece: _Piece, budget: Budget) -> int:
    return piece.tokens if budget.unit == "tokens" else len(piece.samples)


def _split_group(group: list[int], sequences: list[np.ndarray], budget: Budget) -> list[_Piece]:
    """Split a group into pieces within the budget, keeping together the samples that share the most."""
    pieces: list[_Piece] = []
    for index, shared in walk([sequences[sample] for sample in group]):
        sample = group[index]
        length = len(sequences[group[index]])
        grown = _Piece([*pieces[-1].samples, sample], pieces[-1].tokens + length - shared) if pieces else None
        if grown and _size(grown, budget) <= budget.limit:
            pieces[-1] = grown
        else:
            pieces.append(_Piece([sample], length))
    return pieces


def _pack_into_bins(pieces: list[_Piece], count: int, budget: Budget) -> list[_Piece] | None:
    """Put each piece, largest first, into the emptiest of `count` bins. Return None if a bin overflows."""
    heap = [(0, 0, index, list[int]()) for index in range(count)]
    for piece in sorted(pieces, key=lambda piece: (-_size(piece, budget), -piece.tokens)):
        size, tokens, index, samples = heap[0]
        if samples and size + _size(piece, budget) > budget.limit:
            return None
        heapq.heapreplace(heap, (size + _size(piece, budget), tokens + piece.tokens, index, samples + piece.samples))
    return [_Piece(samples, tokens) for _, tokens, _, samples in sorted(heap)]
