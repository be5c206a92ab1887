"""A reward model: a sequence classifier that scores the chosen response above the rejected.

Each step of supervised/loop.py minimises, over a batch's pairs:

    -log sigmoid(score(chosen) - score(rejected))
"""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from nemo_rl.algorithms.losses.pairs import PairLoss, Pairs, comparison
from nemo_rl.batch import Batch
from nemo_rl.config.run import RunConfig
from nemo_rl.data.shapes import Shapes
from nemo_rl.models.policy.interface import Output, Outputs
from nemo_rl.runtime.supervised.method import Method


def method(config: RunConfig) -> Method:
    return Method(shape=Shapes.pair, target="score", loss=BradleyTerryLoss(config.rm.center_coeff))


@dataclass(frozen=True)
class BradleyTerryLoss(PairLoss):
    center_coeff: float = 0.0
    needs: ClassVar[frozenset[Output]] = frozenset({"scores"})

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        pairs = Pairs(batch)
        chosen, rejected = pairs.sum(outputs["scores"])  # each side has one scored token
        loss = -F.logsigmoid(chosen - rejected) + self.center_coeff * (chosen + rejected).square()
        return {name: pairs.spread(term) for name, term in (comparison(chosen, rejected) | {"loss": loss}).items()}
