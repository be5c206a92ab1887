"""Losses over pairs. A pair is a group, whose samples have the scalar `side`: 0 if chosen and 1 if rejected."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.algorithms.losses.penalties import k3
from nemo_rl.batch import Batch
from nemo_rl.config.supervised import DPOConfig
from nemo_rl.models.policy.interface import Output, Outputs


class _Pairs:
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


class _PairLoss:
    """Each pair's terms stand on all its tokens, whose weights add up to one pair's share of the mean."""

    whole_groups: ClassVar[bool] = True

    def weights(self, batch: Batch) -> Tensor:
        pairs = _Pairs(batch)
        return pairs.spread(1 / (pairs.count * pairs.lengths.sum(0))).float()


def _comparison(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    return {
        "accuracy": (chosen > rejected).double(),
        "margin": chosen - rejected,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }


@dataclass(frozen=True)
class DPOLoss(_PairLoss):
    options: DPOConfig
    needs: ClassVar[frozenset[Output]] = frozenset({"logprobs"})

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        options, pairs = self.options, _Pairs(batch)
        logprobs, reference = outputs["logprobs"], batch["reference_logprobs"]
        is_ipo = options.preference_loss == "ipo"
        averages = is_ipo if options.preference_average_log_probs is None else options.preference_average_log_probs
        terms = _comparison(*options.beta * (pairs.mean if averages else pairs.sum)(logprobs - reference))
        margin, doubt = terms["margin"], options.label_smoothing
        if is_ipo:  # Azar et al. 2023
            terms["preference_loss"] = ((margin - 0.5) / options.beta).square()
        else:
            terms["preference_loss"] = -(1 - doubt) * F.logsigmoid(margin) - doubt * F.logsigmoid(-margin)
        terms["sft_loss"] = -(pairs.mean if options.sft_average_log_probs else pairs.sum)(logprobs)[0]
        terms["kl"] = pairs.mean(k3(logprobs - reference))[0]
        terms["loss"] = (
            options.preference_loss_weight * terms["preference_loss"]
            + options.sft_loss_weight * terms["sft_loss"]
            + options.reference_policy_kl_penalty * terms["kl"]
        )
        return {name: pairs.spread(term) for name, term in terms.items()}


@dataclass(frozen=True)
class BradleyTerryLoss(_PairLoss):
    center_coeff: float = 0.0
    needs: ClassVar[frozenset[Output]] = frozenset({"scores"})

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        pairs = _Pairs(batch)
        chosen, rejected = pairs.sum(outputs["scores"])  # each side has one scored token
        terms = _comparison(chosen, rejected)
        terms["loss"] = -F.logsigmoid(terms["margin"]) + self.center_coeff * (chosen + rejected).square()
        return {name: pairs.spread(term) for name, term in terms.items()}
