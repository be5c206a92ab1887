"""A reward model: a sequence classifier that scores the chosen response above the rejected.

loss = the mean over the pairs of -log sigmoid(score(chosen) - score(rejected))
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch.nn.functional as F
from torch import Tensor

from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.algorithms.losses.pairs import PairLoss, Pairs, comparison
from nemo_rl.batch import Batch
from nemo_rl.models.policy.interface import Output, Outputs

if TYPE_CHECKING:
    from nemo_rl.runtime.supervised.run import SupervisedRun

INPUTS = ("chosen_scores", "rejected_scores")


def rm(run: "SupervisedRun") -> None:
    """Train a reward model, which is `run.policy` here. The run logs, validates and saves between the steps."""
    for _ in run.steps():
        pairs = run.next_batch()
        run.log(run.policy.train(pairs, run.loss))


@dataclass(frozen=True)
class BradleyTerryLoss(PairLoss):
    """The loss of a reward model, for a batch of pairs.

    Args:
        center_coeff: The weight of the square of the sum of a pair's scores, which keeps scores around 0.
        custom: The user's function in `rm.loss.name`, in place of the log-sigmoid.
    """

    center_coeff: float = 0.0
    custom: Formula | None = None
    needs: ClassVar[frozenset[Output]] = frozenset({"scores"})

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        pairs = Pairs(batch)
        chosen, rejected = pairs.sum(outputs["scores"])  # each side has one scored token
        terms = comparison(chosen, rejected)
        if self.custom:
            terms |= self.custom.terms(pairs.count, {"chosen_scores": chosen, "rejected_scores": rejected}, "pairs")
        else:
            terms["loss"] = -F.logsigmoid(chosen - rejected)
        if self.center_coeff:
            terms["loss"] = terms["loss"] + self.center_coeff * (chosen + rejected).square()
        return {name: pairs.spread(term) for name, term in terms.items()}
