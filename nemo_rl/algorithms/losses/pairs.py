"""What losses over preference pairs share.

A pair is a group of the batch. Its samples have the scalar `side`, which is 0 for the chosen response and 1 for the
rejected one.
"""

from collections.abc import Iterable
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.errors import UserError
from nemo_rl.models.policy.interface import Loss


def batch_of_pairs(batch: Batch, pairs: Iterable[tuple[int, int]]) -> Batch:
    """Make a batch for a pair loss, such as `DPOLoss`, out of another batch's responses.

    Args:
        batch: The responses, such as those of `run.sample()`.
        pairs: For each pair, the index in `batch` of the chosen sample and of the rejected one. A sample stands for
            its whole episode, and may be in several pairs.

    Example:
        pairs = batch_of_pairs(batch, [(0, 3), (5, 4)])
    """
    episode_of = {sample: samples for samples in batch.episodes() for sample in samples}
    samples: list[int] = []
    groups: list[int] = []
    sides: list[int] = []
    for group, pair in enumerate(pairs):
        indices = [int(index) for index in pair]
        if len(indices) != 2 or not all(index in episode_of for index in indices):
            raise UserError(f"batch_of_pairs: a pair is two indices from 0 to {len(batch) - 1}, not {indices}.")
        for side, index in enumerate(indices):
            episode = episode_of[index]
            samples += episode
            groups += [group] * len(episode)
            sides += [side] * len(episode)
    group_ids = torch.tensor(groups, dtype=torch.int64)
    side_ids = torch.tensor(sides, dtype=torch.int64)
    return batch.select(samples).with_scalars(group=group_ids, side=side_ids, episode=2 * group_ids + side_ids)


class Pairs:
    """Converts between a value for each token of a batch and a value for each of its pairs.

    Example:
        pairs = Pairs(batch)
        chosen, rejected = pairs.sum(outputs["logprobs"])
        return {"loss": pairs.spread(rejected - chosen)}
    """

    def __init__(self, batch: Batch) -> None:
        if "side" not in batch.scalars:
            raise UserError("A pair loss needs a batch of pairs. Make one with `nemo_rl.batch_of_pairs`.")
        self.count, pair_of_sample = batch.numbered("group")
        self._pair_of_token = batch.spread(pair_of_sample)
        self._response_of_token = self._pair_of_token + self.count * batch.spread(batch.scalars["side"].long())
        self.lengths = self.sum(torch.ones_like(self._pair_of_token))

    def sum(self, per_token: Tensor) -> Tensor:
        """Sum over each response's tokens. The result has the shape [2, pairs], with the chosen responses first."""
        # Two long sums are about to be subtracted, so they are in fp64.
        sums = per_token.new_zeros(2 * self.count, dtype=torch.float64)
        return sums.index_add(0, self._response_of_token, per_token.double()).view(2, self.count)

    def mean(self, per_token: Tensor) -> Tensor:
        """Average over each response's tokens, in the same shape as `sum`."""
        return self.sum(per_token) / self.lengths

    def spread(self, per_pair: Tensor) -> Tensor:
        """Repeat each pair's value over the tokens of both its responses."""
        return per_pair[self._pair_of_token]


class PairLoss(Loss):
    """The base of a loss that is a mean over pairs. Its `terms` give each pair's value with `Pairs.spread`."""

    whole_groups: ClassVar[bool] = True

    def weights(self, batch: Batch) -> Tensor:
        """The weights of a pair's tokens add up to one pair's share of the mean."""
        pairs = Pairs(batch)
        return pairs.spread(1 / (pairs.count * pairs.lengths.sum(0))).float()


def logistic_loss(margin: Tensor, label_smoothing: float) -> Tensor:
    """Return -log sigmoid(margin), for labels of which the fraction `label_smoothing` is taken to be wrong."""
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def comparison(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    """Return the metrics that compare the rewards of the chosen and the rejected responses."""
    return {
        "accuracy": (1 + (chosen - rejected).sign().double()) / 2,  # a tie counts as a half
        "margin": chosen - rejected,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
