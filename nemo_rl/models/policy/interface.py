"""The contracts between an algorithm, the policy and a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from nemo_rl.batch import Batch, require_one_each
from nemo_rl.checkpoint.shards import Shard
from nemo_rl.config.parallel import DTensorConfig, Layout, OffloadConfig
from nemo_rl.config.training import OptimizerName
from nemo_rl.errors import UserError
from nemo_rl.models.frozen_adapter import is_factor
from nemo_rl.models.policy.row import Row, RowMaker, uses_ring_attention
from nemo_rl.models.policy.split_master import SplitMaster
from nemo_rl.models.recipe import Recipe
from nemo_rl.user_code import Custom

if TYPE_CHECKING:
    from nemo_rl.models.policy.policy import Policy

# `is_greedy` is 1 where no token is likelier than the sample's, and 0 elsewhere.
# A scalar head's value at a token is that of the state before it, and its score that of the state after it.
# `squared_probs` is the sum of p² over the vocabulary. The last two are exact divergences from another model, which
# `Policy.compare` names.
Output = Literal["logprobs", "entropy", "is_greedy", "squared_probs", "values", "scores", "kl", "teacher_kl"]
Outputs = dict[str, Tensor]


class Loss(ABC):
    """What `Policy.train` minimises: the sum over an update's trained tokens of weight x term.

    A subclass defines `terms`. By default it gets the policy's log-probs, and the loss is the mean over the tokens.
    `weights` and `terms` see trained tokens only, so there is no mask to forget. A loss is sent to the workers with
    each update, so it cannot keep state.

    Example:
        class WeightedLikelihood(Loss):
            def terms(self, batch, outputs):
                return {"loss": -batch.spread(batch.scalars["reward"]) * outputs["logprobs"]}
    """

    @property
    def needs(self) -> frozenset[Output]:
        """The model's outputs that `terms` reads."""
        return frozenset({"logprobs"})

    @property
    def compares_with(self) -> frozenset[str]:
        """The other models, `reference` or `teacher`, whose log-probs `terms` reads as the column `NAME_logprobs`."""
        return frozenset()

    @property
    def whole_groups(self) -> bool:
        """Whether `terms` compares a group's samples, which must then be in one micro-batch."""
        return False

    @property
    def replays_cut_offs(self) -> bool:
        """Whether the outputs are renormalised over the tokens that `top_p`, `top_k` or `min_p` left the sampler."""
        return True

    def prepare(self, batch: Batch, policy: "Policy") -> Batch:
        """Return the batch that `weights` and `terms` get. This sees the whole update first, with all its tokens.

        Add here as scalars whatever `terms` must know of the update as a whole. `policy` is the model to be trained.
        """
        return batch

    def weights(self, batch: Batch) -> Tensor:
        """Return each token's weight. A sample whose weights are all 0 is not run.

        This sees the whole update before it is split over workers, so the split cannot change the result.
        """
        return torch.ones(batch.num_tokens).div_(batch.num_tokens)

    @abstractmethod
    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        """Return a value for each token of a micro-batch: `loss`, and any others, whose weighted means are logged."""


# The note on an error that came before the optimizer's step.
NOT_APPLIED = "The update was not applied."


def checked_terms(loss: Loss, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
    """Call `loss.terms`. A sum or a mean in place of a value for each token would depend on the micro-batches."""
    method = f"{type(loss).__name__}.terms"
    terms = loss.terms(batch, outputs)
    if not (isinstance(terms, dict) and "loss" in terms):
        raise UserError(f"{method} must return a dict that has `loss`.")
    for name, term in terms.items():
        require_one_each(term, batch.num_tokens, "trained tokens", f"`{name}` of {method}")
    return terms


def checked_weights(loss: Loss, batch: Batch) -> Tensor:
    """Call `loss.weights`, which must give a value for each token."""
    weights = loss.weights(batch)
    require_one_each(weights, batch.num_tokens, "trained tokens", f"The result of {type(loss).__name__}.weights")
    return weights


@dataclass(frozen=True)
class OptimizerSpec:
    """The optimizer and clipping. The learning rate comes with each update."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = None
    name: OptimizerName = "adamw"
    muon_momentum: float = 0.95
    muon_nesterov: bool = True
    muon_scale: float = 0.2
    decay_norms_and_biases: bool = True


@dataclass(frozen=True)
class ModelSpec:
    """A role is a setting of this. A model without an optimizer is frozen."""

    recipe: Recipe
    precision: str = "auto"
    temperature: float = 1.0
    gradient_checkpointing: bool = False
    optimizer: OptimizerSpec | None = None
    layout: Layout = field(default_factory=DTensorConfig)
    offload: OffloadConfig = field(default_factory=OffloadConfig)
    backend: Custom | None = None  # in place of the layout's own
    frozen: tuple[str, ...] = ()  # patterns for the names of weights
    router_bias_update_rate: float = 0.0  # above 0 only if the model has such biases, and they can be updated
    reads_hints: bool = False  # of a teacher: it reads each sample with its hint applied

    @property
    def keeps_prefixes(self) -> bool:
        """Whether a prefix can run once for several micro-batches.

        That takes a backend of ours that finishes one micro-batch before it starts the next, which a pipeline does not.
        """
        is_sequential = self.backend is None and self.layout.sizes.pipeline == 1
        return is_sequential and not uses_ring_attention(self.layout, self.recipe)

    def trains(self, name: str, lora: Container[str] | None) -> bool:
        """`lora` has the names of an adapter's weights."""
        is_frozen = is_factor(name) or any(fnmatchcase(name, pattern) for pattern in self.frozen)
        return bool(self.optimizer) and not is_frozen and (lora is None or name in lora)


@dataclass(frozen=True)
class Update:
    """A last stage's account of an optimizer step. The step was not applied if the norm is not finite."""

    loss: float
    sums: dict[str, float]  # of the other terms times the column `share`, over this rank's tokens
    grad_norm: float
    flops: float = 0.0  # of the whole replica
    rerouted: float | None = None  # the share of the replayed routes, on all ranks, that the routers would not choose
    expert_imbalance: float | None = None  # on all ranks, if the routers' biases are updated


class Part(NamedTuple):
    """One of a rank's tensors. A trained one is what the optimizer updates, and is in fp32 unless it is `split`."""

    tensor: Tensor
    cut: Callable[[Tensor], list[Shard]]  # it, or a tensor like it, into shards of transformers' tensors
    trained: bool
    is_first_copy: bool  # it is the first copy of these values among the ranks
    split: SplitMaster | None = None  # the rest of the master weights, if `tensor` is the model's own bf16 parameter

    @property
    def master(self) -> Tensor | SplitMaster:
        """What holds the fp32 gradient, as its `grad`."""
        return self.split or self.tensor


class OptimizerState(Protocol):
    """What an update rule keeps between steps."""

    def tensors(self) -> list[Tensor]:
        """Return the memory that it takes, which may be offloaded between steps."""

    def shards(self) -> Iterator[Shard]:
        """Yield the shards that this rank writes to a checkpoint."""

    def load(self, folder: Path, weights: set[str]) -> None:
        """Load the state of the named weights from a checkpoint of any layout."""


class UpdateRule(Protocol):
    """A rule such as AdamW, over some of a rank's trained parts."""

    @property
    def state(self) -> OptimizerState: ...

    def apply(self, learning_rate: float, step: int) -> None:
        """Change the parts by their gradients, which may be overwritten. Steps count from 1."""


@dataclass
class Updater:
    """A rank's update rules, with the settings of the next update, which `Optimizer` fills in."""

    rules: list[UpdateRule]
    learning_rate: float = 0.0
    step: int = 1

    @torch.no_grad()
    def apply(self) -> None:
        """Change all trained parts by their gradients. All ranks must call it together."""
        for rule in self.rules:
            rule.apply(self.learning_rate, self.step)


Objective = Callable[[Row, Outputs], Tensor]


BACKEND_INPUTS = ("spec", "slot", "model", "lora")


class Backend(Protocol):
    """One rank's part of a model, built with its weights unset."""

    make_row: RowMaker
    parts: list[Part]
    updater: Updater  # from `build_updater`

    @property
    def model(self) -> nn.Module: ...

    def infer(self, rows: Iterator[Row], count: int) -> list[Outputs]:
        """Each row's outputs, on the last stage."""

    def accumulate(self, rows: Iterator[Row], count: int, objective: Objective, scale: float) -> None:
        """Leave in the trained parts `scale` times the gradient of the objective, summed over all ranks' rows."""

    def step(self) -> None:
        """Call `updater.apply`, and refresh."""

    def refresh(self) -> None:
        """Carry a change of the parts into the weights that run."""

    def gradient_buffers(self) -> list[Tensor]:
        """Memory whose contents do not matter between updates."""


class PrefixBackend(Backend, Protocol):
    """A backend that can run a prefix once for several micro-batches.

    The prefixes' passes run whenever it asks `rows` for the next one. So it must have finished the row before, and it
    must exhaust `rows` before it reduces the gradients.
    """

    def hidden_states(self, row: Row) -> Tensor:
        """Run the layers on a row, and return their output."""
