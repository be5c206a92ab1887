"""What losses over pairs share. A pair is a group, whose samples have the scalar `side`: 0 is chosen, 1 rejected."""

from typing import ClassVar

import torch
from torch import Tensor

from nemo_rl.batch import Batch


class Pairs:
    """Between values per token and values per pair."""

    def __init__(self, batch: Batch) -> None:
        groups, pairs = batch.scalars["group"].unique(return_inverse=True)
        self.count = len(groups)
        self._pair = batch.spread(pairs)
        self._place = self._pair + self.count * batch.spread(batch.scalars["side"].long())
        self.lengths = self.sum(torch.ones_like(self._pair))

    def sum(self, per_token: Tensor) -> Tensor:
        """As [chosen or rejected, pair]. Two long sums are about to be subtracted, so they are in fp64."""
        sums = per_token.new_zeros(2 * self.count, dtype=torch.float64)
        return sums.index_add(0, self._place, per_token.double()).view(2, self.count)

    def mean(self, per_token: Tensor) -> Tensor:
        return self.sum(per_token) / self.lengths

    def spread(self, per_pair: Tensor) -> Tensor:
        return per_pair[self._pair]


class PairLoss:
    """Each pair's terms stand on all its tokens, whose weights add up to one pair's share of the mean."""

    whole_groups: ClassVar[bool] = True

    def weights(self, batch: Batch) -> Tensor:
        pairs = Pairs(batch)
        return pairs.spread(1 / (pairs.count * pairs.lengths.sum(0))).float()


def comparison(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    """What is logged of the two sides' rewards."""
    return {
        "accuracy": (1 + (chosen - rejected).sign().double()) / 2,  # a tie counts as a half
        "margin": chosen - rejected,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
