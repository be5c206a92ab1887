"""The order of a rank's passes, in which a prefix that several micro-batches share is computed once.

The prefix runs forward, then each of its branches runs forward and backward against what the prefix has kept, and last
the prefix runs backward with the sum of their gradients. A branch may be a prefix in turn.
"""

import math
from functools import cache
from itertools import pairwise, zip_longest
from typing import NamedTuple

from nemo_rl.models.policy.sharing import Sharing

_DEEPEST = 32  # prefixes within each other


class Piece(NamedTuple):
    """Samples that run together, or else a prefix with the pieces that continue it."""

    samples: list[int]  # of a prefix, any one that begins with it
    tokens: int  # from the samples' beginning, with those that they share counted once
    branches: tuple["Piece", ...] = ()

    @property
    def work(self) -> tuple[int, int]:
        """The number of micro-batches in it, and a measure of their size."""
        below = [branch.work for branch in self.branches]
        return 1 + sum(count for count, _ in below), self.tokens + sum(tokens for _, tokens in below)

    @property
    def num_samples(self) -> int:
        """The number of samples in it, or of a prefix in all its branches."""
        return sum(branch.num_samples for branch in self.branches) if self.branches else len(self.samples)


class Span(NamedTuple):
    """Which of its samples' tokens a micro-batch computes."""

    depth: int = 0  # the number of prefixes that it continues
    start: int = 0  # their total length
    stop: int | None = None  # if set, the micro-batch is itself a prefix, which ends here
    stands_for: int = 1  # the number of samples that each of its own stands for. A prefix has one for all.

    @property
    def is_prefix(self) -> bool:
        return self.stop is not None


WHOLE = Span()


class MicroBatch(NamedTuple):
    """One forward and backward pass. It may have no samples, to keep its rank in step with the others."""

    samples: list[int]
    span: Span
    tokens: int  # that it computes

    @property
    def scored(self) -> list[int]:
        """The samples that it gives outputs for. A prefix ends before the first token that predicts a trained one."""
        return [] if self.span.is_prefix else self.samples


class PrefixPlanner:
    """Finds the prefixes that are worth a micro-batch of their own.

    Args:
        groups: The pieces of each group, in depth-first order.
        sharing: The tokens of their batch.
        overhead: The cost of one more micro-batch, in tokens.

    Attributes:
        common: The length of the prefix that all pieces have, such as a system prompt.
    """

    def __init__(self, groups: list[list[Piece]], sharing: Sharing, overhead: int) -> None:
        self._groups = groups
        self._overhead = overhead
        self._shared_with_next = cache(lambda index: self._neighbours(groups[index], sharing))
        self.common = sharing.common_prefix([sample for group in groups for piece in group for sample in piece.samples])

    def under_prefixes(self, most: int) -> list[Piece]:
        """Return all pieces, with at most `most` of a group under each of its prefixes."""
        result = []
        for index, group in enumerate(self._groups):
            size = math.ceil(len(group) / math.ceil(len(group) / most))
            if size == 1:
                result += group
                continue
            shared = self._shared_with_next(index)
            for first in range(0, len(group), size):
                result += self._nest(group[first : first + size], shared[first : first + size - 1], self.common, 0)
        return result

    def under_the_common_prefix(self, shares: list[list[Piece]]) -> list[list[Piece]]:
        """Put each rank's pieces under the prefix that they all have, if that saves time."""
        if not self._pays(self.common, max(map(len, shares))):
            return shares
        any_sample = self._groups[0][0].samples[:1]
        return [[Piece(any_sample, self.common, tuple(share))] if share else [] for share in shares]

    def _pays(self, tokens: int, branches: int) -> bool:
        return tokens * (branches - 1) > self._overhead

    def _nest(self, pieces: list[Piece], shared: list[int], start: int, depth: int) -> list[Piece]:
        """Put pieces under the prefix that they all have, and those that share more under longer ones.

        `shared` has the length of the prefix of each piece and the next. The first `start` tokens are kept already.
        """
        if len(pieces) == 1 or depth == _DEEPEST:
            return pieces
        length = min(shared)
        cuts = [0, *(index + 1 for index, tokens in enumerate(shared) if tokens == length), len(pieces)]
        pays = self._pays(length - start, len(cuts) - 1)
        branches = []
        for first, stop in pairwise(cuts):
            branches += self._nest(pieces[first:stop], shared[first : stop - 1], length if pays else start, depth + 1)
        return [Piece(pieces[0].samples[:1], length, tuple(branches))] if pays else branches

    @staticmethod
    def _neighbours(pieces: list[Piece], sharing: Sharing) -> list[int]:
        return [sharing.common_prefix(piece.samples + following.samples) for piece, following in pairwise(pieces)]


def in_rounds(shares: list[list[Piece]]) -> list[list[MicroBatch]]:
    """Turn each rank's pieces into rounds of micro-batches, with one for each rank.

    The passes contain collectives, so where one rank runs a prefix, all do, if only an empty one.
    """
    return _rounds(shares, [0] * len(shares), 0)


def _rounds(shares: list[list[Piece]], starts: list[int], depth: int) -> list[list[MicroBatch]]:
    rounds = []
    for pieces in zip_longest(*shares, fillvalue=Piece([], 0)):
        if not any(piece.branches for piece in pieces):
            rounds.append(
                [_micro_batch(piece, Span(depth, start)) for piece, start in zip(pieces, starts, strict=True)]
            )
            continue
        prefixes = [piece if piece.branches else Piece([], 0, (piece,)) for piece in pieces]
        spans = [
            Span(depth, start, max(start, piece.tokens), piece.num_samples)
            for piece, start in zip(prefixes, starts, strict=True)
        ]
        rounds.append([_micro_batch(piece, span) for piece, span in zip(prefixes, spans, strict=True)])
        branches = [list(piece.branches) for piece in prefixes]
        rounds += _rounds(branches, [span.stop or 0 for span in spans], depth + 1)
    return rounds


def _micro_batch(piece: Piece, span: Span) -> MicroBatch:
    return MicroBatch(piece.samples, span, max(0, piece.tokens - span.start))
