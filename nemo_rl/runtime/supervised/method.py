"""What a supervised algorithm gives the loop."""

from dataclasses import dataclass
from importlib import import_module
from typing import Literal

from nemo_rl.config.run import RunConfig
from nemo_rl.data.loading import Shape
from nemo_rl.data.task import Example
from nemo_rl.models.policy.interface import Loss


@dataclass(frozen=True)
class Method:
    shape: Shape[Example]  # how a row is read
    target: Literal["all", "last", "score"]  # the assistant's turns, the last of them, or a classifier's score
    loss: Loss
    needs_reference: bool = False  # for the column `reference_logprobs`

    @staticmethod
    def of(config: RunConfig) -> "Method":
        """As the file of the config's algorithm defines it."""
        return import_module(f"nemo_rl.algorithms.{config.algorithm}").method(config)
