"""SimPO, CPO and ORPO: losses over preference pairs that need no reference model.

They judge a response by the mean of its log-probs, written here as m, or by their sum s.

    SimPO (Meng et al. 2024):  -log sigmoid(beta * (m(chosen) - m(rejected)) - gamma)
    CPO (Xu et al. 2024):      SFT on the chosen - log sigmoid(beta * (s(chosen) - s(rejected)))
    ORPO (Hong et al. 2024):   SFT on the chosen - beta * log sigmoid(log odds(chosen) - log odds(rejected)),
                               where odds = exp(m) / (1 - exp(m))
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.algorithms.losses.pairs import PairLoss, Pairs, comparison, logistic_loss
from nemo_rl.batch import Batch
from nemo_rl.models.policy.interface import Outputs

if TYPE_CHECKING:
    from nemo_rl.models.policy.policy import Policy

_HIGHEST_LOGPROB = -1e-7  # in fp32 a memorised response reaches 0, and its odds would be infinite


@dataclass(frozen=True, kw_only=True)
class CPOLoss(PairLoss):
    """The loss of CPO, for a batch of pairs.

    The arguments are keys of the config's `dpo` section, such as `CPOLoss(beta=0.1, sft_loss_weight=1.0)`.
    """

    beta: float = 0.1
    label_smoothing: float = 0.0
    sft_loss_weight: float = 0.0

    def prepare(self, batch: Batch, policy: "Policy") -> Batch:
        return _with_mean_chosen_length(batch)

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        pairs = Pairs(batch)
        chosen, rejected = self.beta * self._logprobs_of_responses(pairs, outputs["logprobs"])
        terms = comparison(chosen, rejected)
        terms["preference_loss"] = logistic_loss(chosen - rejected - self._target_margin, self.label_smoothing)
        terms["sft_loss"] = _sft_loss(batch, pairs, outputs["logprobs"])
        terms["loss"] = terms["preference_loss"] + self.sft_loss_weight * terms["sft_loss"]
        return {name: pairs.spread(term) for name, term in terms.items()}

    def _logprobs_of_responses(self, pairs: Pairs, logprobs: Tensor) -> Tensor:
        return pairs.sum(logprobs)

    @property
    def _target_margin(self) -> float:
        return 0.0


@dataclass(frozen=True, kw_only=True)
class SimPOLoss(CPOLoss):
    """The loss of SimPO, for a batch of pairs. It is CPO's, with mean log-probs and a margin to reach.

    The arguments are keys of the config's `dpo` section, such as `SimPOLoss(beta=2.0, simpo_gamma=1.0)`.
    """

    simpo_gamma: float = 0.5

    def _logprobs_of_responses(self, pairs: Pairs, logprobs: Tensor) -> Tensor:
        return pairs.mean(logprobs)

    @property
    def _target_margin(self) -> float:
        return self.simpo_gamma


@dataclass(frozen=True, kw_only=True)
class ORPOLoss(PairLoss):
    """The loss of ORPO, for a batch of pairs.

    The arguments are keys of the config's `dpo` section, such as `ORPOLoss(beta=0.05, orpo_prompt_loss=False)`.
    """

    beta: float = 0.1
    orpo_prompt_loss: bool = True

    def prepare(self, batch: Batch, policy: "Policy") -> Batch:
        batch = batch.with_columns(is_response=batch["trained"])
        if self.orpo_prompt_loss:
            batch = _with_chosen_prompts_trained(batch)
        return _with_mean_chosen_length(batch)

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        pairs = Pairs(batch)
        is_response = batch["is_response"]
        logprobs = pairs.sum(outputs["logprobs"] * is_response) / pairs.sum(is_response)
        chosen, rejected = logprobs - torch.log(-torch.expm1(logprobs.clamp(max=_HIGHEST_LOGPROB)))
        terms = comparison(*self.beta * logprobs)
        terms["preference_loss"] = -F.logsigmoid(chosen - rejected)
        terms["sft_loss"] = _sft_loss(batch, pairs, outputs["logprobs"])
        terms["loss"] = terms["sft_loss"] + self.beta * terms["preference_loss"]
        return {name: pairs.spread(term) for name, term in terms.items()}


def _sft_loss(batch: Batch, pairs: Pairs, logprobs: Tensor) -> Tensor:
    """Return a value for each pair, whose mean over the update is that of -logprobs over all its chosen tokens."""
    return -pairs.sum(logprobs / batch.spread(batch.scalars["mean_chosen_length"]))[0]


def _with_mean_chosen_length(batch: Batch) -> Batch:
    length = Pairs(batch.trained_only()).lengths[0].mean()
    return batch.with_scalars(mean_chosen_length=length.repeat(len(batch)))


def _with_chosen_prompts_trained(batch: Batch) -> Batch:
    """Mark every token of the chosen samples, but the first, which nothing predicts, and those of images."""
    is_chosen_text = batch.spread(batch.scalars["side"] == 0) & (batch["tokens"] >= 0)
    is_chosen_text[batch.lengths.cumsum(0) - batch.lengths] = False
    return batch.with_columns(trained=batch["trained"] | is_chosen_text)
