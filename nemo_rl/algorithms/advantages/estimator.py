"""What surrounds every estimator: whole episodes go in, and what comes out is whitened and clipped."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.algorithms.advantages import formulas
from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.batch import Batch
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
        whiten_over: What counts once in that mean and deviation: `tokens` or `episodes`.
    """

    formula: Formula
    whiten: bool = False
    low: float = -math.inf
    high: float = math.inf
    whiten_over: str = "tokens"

    @classmethod
    def from_config(cls, options: AdvantageConfig, algorithm: str = "grpo") -> "Estimator":
        formula = Formula.from_config(dict(options), f"{algorithm}.advantage", _FORMULAS, INPUTS)
        return cls(formula, options.whitens, options.min or -math.inf, options.max or math.inf, options.whiten_over)

    @property
    def reward_parts(self) -> list[str]:
        """The names of the rewards that the formula reads, each as the scalar `reward/NAME`."""
        parts = self.formula.options.get("parts") if "parts" in self.formula.reads else None
        return list(parts) if isinstance(parts, dict) else []

    @property
    def reads_every_part(self) -> bool:
        """Whether it compares whichever parts a reward turns out to have."""
        return not self.formula.custom and "parts" in self.formula.reads and not self.reward_parts

    def weights_of_parts(self, found: list[str]) -> dict[str, float]:
        """Return the weight of each reward that the formula reads. `found` are the parts that a step's rewards have."""
        options = self.formula.options
        if not self.reads_every_part:
            return {name: options["parts"][name] for name in self.reward_parts}
        given = zip(found, options["parts"], strict=False)  # the formula checks their number
        return dict.fromkeys(found, 1.0) | dict(given)

    @property
    def reads_squared_probs(self) -> bool:
        """Whether the formula needs the policy's outputs as the columns `old_logprobs` and `squared_probs`."""
        return not self.formula.custom and "squared_probs" in self.formula.reads

    def __call__(self, batch: Batch) -> Batch:
        """Add the column `advantages`, and with a critic's `values` also `returns`."""
        trained = batch.trained_only()
        members = _samples_of_episodes(trained)
        # So an episode of several samples counts once, and a tool's output takes no time in a discounted sum.
        episodes = _with_rewards(trained.merge_samples(members))
        samples = [sample for own in members for sample in own]
        columns = self._estimate(episodes)
        return batch.with_columns(**{name: batch.from_trained(values, samples) for name, values in columns.items()})

    def _estimate(self, episodes: Batch) -> dict[str, Tensor]:
        """Return the new columns for a batch that has a row of trained tokens for each episode."""
        values = episodes["values"].double() if "values" in episodes.columns else None
        inputs = {"batch": episodes, "values": values, "greedy_rewards": episodes.scalars.get("greedy_reward")}
        if self.reads_squared_probs:
            inputs["squared_probs"] = episodes["squared_probs"]
        columns = self.formula.columns("advantages", episodes.num_tokens, inputs)
        advantages = columns["advantages"].double()
        if self.formula.custom and not advantages.isfinite().all():
            raise self.formula.fault("gave advantages that are not finite.")
        results = {} if values is None else {"returns": columns.get("returns", values + advantages).float()}
        if self.whiten:
            counted = episodes.mean_per_sample(advantages) if self.whiten_over == "episodes" else advantages
            advantages = _whitened(advantages, counted)
        if "fixed_advantages" in episodes.columns:  # of the replies that reward shaping has found malformed
            fixed = episodes["fixed_advantages"].double()
            advantages = torch.where(fixed != 0, fixed, advantages)
        results["advantages"] = advantages.float().clamp_(self.low, self.high)
        return results


def _samples_of_episodes(trained: Batch) -> list[list[int]]:
    """Return the samples of each episode, without those that have no tokens."""
    members: dict[int, list[int]] = {}
    for sample, (episode, count) in enumerate(
        zip(trained.scalars["episode"].tolist(), trained.lengths.tolist(), strict=True)
    ):
        if count:
            members.setdefault(episode, []).append(sample)
    return list(members.values())


def _with_rewards(episodes: Batch) -> Batch:
    """Add the column `rewards`. What no token has earned falls on an episode's last."""
    totals = episodes.scalars["reward"].clone()  # a user's estimator may change the scalar before it reads the column
    if "token_rewards" in episodes.columns:
        earned = episodes["token_rewards"].double()
        rest = totals - episodes.sum_per_sample(earned)
        return episodes.with_columns(rewards=earned.index_add(0, episodes.lengths.cumsum(0) - 1, rest))

    # Most estimators read only the totals, so this column is not built until one asks for it.
    def rewards_of(episode: int) -> Tensor:
        rewards = torch.zeros(int(episodes.lengths[episode]), dtype=torch.float64)
        rewards[-1] += totals[episode]
        return rewards

    return episodes.with_lazy_column("rewards", rewards_of, torch.float64)


def _whitened(values: Tensor, counted: Tensor) -> Tensor:
    """Standardise values by the mean and the deviation of those that are `counted`."""
    if counted.max() == counted.min():  # no rounding noise over a tiny deviation
        return values - counted[0]
    return (values - counted.mean()).div_((counted.var() + 1e-8).sqrt())
