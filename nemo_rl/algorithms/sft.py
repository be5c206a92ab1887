"""Supervised fine-tuning: raise the likelihood of the assistant's turns, or of plain text.

Each step of supervised/loop.py minimises, over a batch's trained tokens:

    -log policy(token | the tokens before it)
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.config.run import RunConfig
from nemo_rl.data.shapes import Shapes
from nemo_rl.models.policy.interface import Output, Outputs
from nemo_rl.runtime.supervised.method import Method


def method(config: RunConfig) -> Method:
    return Method(shape=Shapes.demonstration, target=config.sft.train_on, loss=NegativeLogLikelihood())


@dataclass(frozen=True)
class NegativeLogLikelihood:
    """The mean over all trained tokens of an update."""

    needs: ClassVar[frozenset[Output]] = frozenset({"logprobs"})
    whole_groups: ClassVar[bool] = False

    def weights(self, batch: Batch) -> Tensor:
        return torch.ones(len(batch["tokens"])) / len(batch["tokens"])

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        return {"loss": -outputs["logprobs"]}
