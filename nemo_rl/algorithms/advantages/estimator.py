"""What surrounds every estimator: whole episodes go in, and what comes out is whitened and clipped."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.algorithms.advantages import formulas
from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.batch import ROUTES, Batch
from nemo_rl.config.objective import ESTIMATORS, AdvantageConfig

_FORMULAS = {name: getattr(formulas, estimator.function) for name, estimator in ESTIMATORS.items()}
INPUTS = ("batch", "values", "greedy_rewards")


@dataclass(frozen=True)
class Estimator:
    """Turns a batch's rewards into the column `advantages`. `run.estimator` is the one that the config describes.

    Args:
        formula: The function that compares the episodes, such as GRPO's standard score within a group.
        whiten: Give the advantages a mean of 0 and a deviation of 1 over the batch's tokens.
        low, high: The bounds that they are then clipped to.
    """

    formula: Formula
    whiten: bool = False
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def from_config(cls, options: AdvantageConfig, algorithm: str = "grpo") -> "Estimator":
        formula = Formula.from_config(dict(options), f"{algorithm}.advantage", _FORMULAS, INPUTS)
        whiten = options.whiten
        if whiten is None:
            whiten = options.name in ESTIMATORS and ESTIMATORS[options.name].whitens
        return cls(formula, whiten, options.min or -math.inf, options.max or math.inf)

    def __call__(self, batch: Batch) -> Batch:
        """Add the column `advantages`, and with a critic's `values` also `returns`."""
        episodes, places = _episodes(batch)
        values = episodes["values"].double() if "values" in batch.columns else None
        inputs = {"batch": episodes, "values": values, "greedy_rewards": episodes.scalars.get("greedy_reward")}
        columns = self.formula.columns("advantages", len(places), inputs)
        advantages = columns["advantages"].double()
        if self.formula.custom and not advantages.isfinite().all():
            raise self.formula.fault("gave advantages that are not finite.")
        results = {} if values is None else {"returns": columns.get("returns", values + advantages)}
        results["advantages"] = (_whitened(advantages) if self.whiten else advantages).clamp(self.low, self.high)
        blank = torch.zeros(len(batch["tokens"]))
        return batch.with_columns(**{name: blank.index_put((places,), own.float()) for name, own in results.items()})


def _episodes(batch: Batch) -> tuple[Batch, Tensor]:
    """Return a row of trained tokens for each episode, and where those are in the batch's columns.

    So an episode of several samples counts once, and a tool's output takes no time in a discounted sum.
    """
    counts = batch.sum_per_sample(batch["trained"].long())
    members: dict[int, list[int]] = {}
    for sample, (episode, count) in enumerate(zip(batch.scalars["episode"].tolist(), counts.tolist(), strict=True)):
        if count:
            members.setdefault(episode, []).append(sample)
    places = batch.token_indices([sample for samples in members.values() for sample in samples])
    places = places[batch["trained"][places]]
    firsts = [samples[0] for samples in members.values()]
    episodes = Batch(
        torch.stack([counts[samples].sum() for samples in members.values()]),
        {name: column[places] for name, column in batch.without(ROUTES).columns.items()},
        {name: scalar[firsts] for name, scalar in batch.scalars.items()},
    )
    # What no token has earned falls on the last.
    earned = episodes.columns.get("token_rewards", torch.zeros(len(places))).double()
    rest = episodes.scalars["reward"] - episodes.sum_per_sample(earned)
    return episodes.with_columns(rewards=earned.index_add(0, episodes.lengths.cumsum(0) - 1, rest)), places


def _whitened(values: Tensor) -> Tensor:
    if values.max() == values.min():  # exactly 0, not rounding noise over a tiny deviation
        return torch.zeros_like(values)
    return (values - values.mean()) / (values.var() + 1e-8).sqrt()
