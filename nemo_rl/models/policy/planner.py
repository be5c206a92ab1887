"""Splitting a batch into micro-batches and assigning them to data-parallel ranks."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from nemo_rl.batch import Batch
from nemo_rl.models.policy.passes import MicroBatch, Piece, PrefixPlanner, in_rounds
from nemo_rl.models.policy.sharing import Sharing


@dataclass(frozen=True)
class Budget:
    """The size limit of one micro-batch, which includes any prefix that is kept for it."""

    limit: int
    unit: Literal["tokens", "samples"] = "tokens"
    ample: int | None = None  # a size beyond which packing more groups together is no faster
    overhead: int = 0  # what one more micro-batch costs in time, as a number of tokens


def plan(
    batch: Batch,
    ranks: int,
    budget: Budget,
    *,
    only: Iterable[int] | None = None,
    packed: bool = True,
    whole_groups: bool = False,
    keeps_prefixes: bool = True,
) -> list[list[MicroBatch]]:
    """Return the micro-batches of each rank.

    All ranks get the same number, of about equal cost. A group stays in one micro-batch unless it exceeds the budget or
    a rank would be idle, and with `whole_groups` even then. With `keeps_prefixes`, what several micro-batches begin
    with becomes a micro-batch of its own, and so is computed once. `only` limits the plan to some of the samples.
    """
    samples = list(range(len(batch)) if only is None else only)
    if not packed and budget.unit == "tokens":  # rows are padded to the longest
        budget = Budget(max(1, budget.limit // int(batch.lengths[samples].max())), "samples")
    sharing = Sharing(batch)
    largest_piece = Budget(len(batch), "samples") if whole_groups else budget
    groups = [_split_group(group, sharing, largest_piece) for group in batch.groups(samples)]
    if not whole_groups:
        _halve_until(min(ranks, len(samples)), groups, sharing)
    budget = replace(budget, limit=budget.ample or budget.limit)
    if not (keeps_prefixes and packed):
        return _by_rank(in_rounds(_deal([piece for group in groups for piece in group], ranks, budget, 0)))

    # The more pieces a prefix serves, the less is computed, but the harder it is to give all ranks equal work.
    prefixes = PrefixPlanner(groups, sharing, budget.overhead)
    plans = []
    for most in _halvings(max(map(len, groups)), ranks):
        shares = _deal(prefixes.under_prefixes(most), ranks, budget, prefixes.common)
        plans.append(in_rounds(prefixes.under_the_common_prefix(shares)))
    return _by_rank(min(plans, key=lambda rounds: _duration(rounds, budget.overhead)))


def _size(piece: Piece, budget: Budget) -> int:
    return piece.tokens if budget.unit == "tokens" else len(piece.samples)


def _split_group(group: list[int], sharing: Sharing, budget: Budget) -> list[Piece]:
    """Split a group into pieces within the budget, keeping together the samples that share the most."""
    pieces: list[Piece] = []
    for sample, length, shared in sharing.walk(group):
        grown = Piece([*pieces[-1].samples, sample], pieces[-1].tokens + length - shared) if pieces else None
        if grown and _size(grown, budget) <= budget.limit:
            pieces[-1] = grown
        else:
            pieces.append(Piece([sample], length))
    return pieces


def _halve_until(count: int, groups: list[list[Piece]], sharing: Sharing) -> None:
    """Halve the largest piece, in place, until there are `count` pieces."""
    largest = [(-piece.tokens, index, piece) for index, group in enumerate(groups) for piece in group]
    missing = count - len(largest)
    heapq.heapify(largest)
    while missing > 0:
        _, index, piece = heapq.heappop(largest)
        if len(piece.samples) == 1:
            continue
        halves = _split_group(piece.samples, sharing, Budget(math.ceil(len(piece.samples) / 2), "samples"))
        place = groups[index].index(piece)
        groups[index][place : place + 1] = halves
        for half in halves:
            heapq.heappush(largest, (-half.tokens, index, half))
        missing -= 1


def _halvings(pieces: int, ranks: int) -> list[int]:
    """Return the numbers of pieces under one prefix that are worth trying. One rank has no work to balance."""
    counts = [pieces]
    while counts[-1] > 1 and ranks > 1:
        counts.append(math.ceil(counts[-1] / 2))
    return counts


def _deal(pieces: list[Piece], ranks: int, budget: Budget, common: int) -> list[list[Piece]]:
    """Pack the pieces and deal them out. Ranks wait for each other, so they get similar ones at the same time.

    All pieces begin with the same `common` tokens.
    """
    prefixes = sorted((piece for piece in pieces if piece.branches), key=lambda piece: piece.work, reverse=True)
    bins = _pack([piece for piece in pieces if not piece.branches], ranks, budget, common)
    # A rank that is left without a prefix runs bins while the others run their branches.
    while len(prefixes) % ranks:
        count = len(prefixes[-(len(prefixes) % ranks)].branches)
        prefixes.append(Piece([], 0, tuple(bins[:count]) or (Piece([], 0),)))
        del bins[:count]
    in_order = prefixes + bins
    return [in_order[rank::ranks] for rank in range(ranks)]


def _pack(pieces: list[Piece], ranks: int, budget: Budget, common: int) -> list[Piece]:
    """Pack pieces into the fewest rounds of bins, with one bin for each rank. Return the bins, the largest first."""
    if not pieces:
        return []
    pieces = sorted(pieces, key=lambda piece: (-_size(piece, budget), -piece.tokens))
    # A piece that exceeds the limit takes one bin, however large it is.
    rounds = math.ceil(sum(min(_size(piece, budget), budget.limit) for piece in pieces) / (budget.limit * ranks))
    while (bins := _pack_into_bins(pieces, rounds * ranks, budget, common)) is None:
        rounds += 1 + rounds // 32
    return sorted((piece for piece in bins if piece.samples), key=lambda piece: -piece.tokens)


def _pack_into_bins(pieces: list[Piece], count: int, budget: Budget, common: int) -> list[Piece] | None:
    """Put each piece in turn into the emptiest of `count` bins. Return None if a bin overflows."""
    heap = [(0, common, index, list[int]()) for index in range(count)]
    for piece in pieces:
        size, tokens, index, samples = heap[0]
        size += _size(piece, budget)
        if samples and size > budget.limit:
            return None
        heapq.heapreplace(heap, (size, tokens + piece.tokens - common, index, samples + piece.samples))
    return [Piece(samples, tokens) for _, tokens, _, samples in sorted(heap)]


def _duration(rounds: list[list[MicroBatch]], overhead: int) -> int:
    """Estimate the time that the rounds take, as a number of tokens."""
    return sum(overhead + max(micro.tokens for micro in micro_batches) for micro_batches in rounds)


def _by_rank(rounds: list[list[MicroBatch]]) -> list[list[MicroBatch]]:
    return [list(share) for share in zip(*rounds, strict=True)]
