"""The contracts between an algorithm, the policy and a backend."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.models.recipe import Recipe

# A scalar head's value at a token is that of the state before it, and its score that of the state after it.
Output = Literal["logprobs", "entropy", "values", "scores"]
Outputs = dict[str, Tensor]


class Loss(Protocol):
    """The objective is the sum of weight x term over trained tokens. A loss is a frozen, picklable value.

    Both methods get a batch of trained tokens only, so there is no mask to forget.
    """

    @property
    def needs(self) -> frozenset[Output]:
        """The outputs that `terms` reads."""

    @property
    def whole_groups(self) -> bool:
        """Whether `terms` compares a group's samples, which must then run together."""

    def weights(self, batch: Batch) -> Tensor:
        """Each token's weight. This sees a whole update before it is split, so the split cannot change the result.
        A sample whose weights are all 0 is not run."""

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        """Per-token values for some of the update's samples: `loss`, and others whose weighted means are logged."""


@dataclass(frozen=True)
class OptimizerSpec:
    """AdamW and clipping. The learning rate comes with each update."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = None


@dataclass(frozen=True)
class ModelSpec:
    """A role is a setting of this. A model without an optimizer is frozen."""

    recipe: Recipe
    precision: str = "auto"
    temperature: float = 1.0
    gradient_checkpointing: bool = False
    optimizer: OptimizerSpec | None = None


@dataclass(frozen=True)
class Update:
    """One rank's account of an optimizer step. The step was not applied if the norm is not finite."""

    loss: float
    sums: dict[str, float]  # of the other terms times the column `share`, over this rank's tokens
    grad_norm: float


class Backend(Protocol):
    """One rank's part of a model. All ranks make the same calls with as many micro-batches, some perhaps empty."""

    def forward(self, micro_batches: Sequence[Batch], needs: frozenset[Output], adapted: bool) -> list[Outputs]:
        """Each micro-batch's outputs at its trained tokens. Unless `adapted`, an adapter is off."""

    def train(self, micro_batches: Sequence[Batch], loss: Loss, learning_rate: float) -> Update:
        """One optimizer step. The tokens' weights are in the column `weight`."""

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors in the compute type, one at a time, by their names in transformers. An adapter is merged in."""

    def release(self) -> None:
        """Hand back the device memory that is not needed between calls."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...
