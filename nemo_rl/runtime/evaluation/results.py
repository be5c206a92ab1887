"""An evaluation's figures, with each row's part in them, from which two evaluations are compared."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nemo_rl.metrics import Metrics


class Terms(NamedTuple):
    """Each row's part in a figure, which is the sum of `totals` over the sum of `weights`, or the exponential of that.

    For a mean, each weight is 1. For a loss, a row's total is the sum over its tokens, and its weight their number.
    """

    totals: list[float]
    weights: list[float]  # 0 for a row that has no part in the figure
    is_exponential: bool = False
    is_per_token: bool = False

    @property
    def value(self) -> float:
        ratio = math.fsum(self.totals) / math.fsum(self.weights)
        with np.errstate(over="ignore"):
            return float(np.exp(ratio)) if self.is_exponential else ratio

    def influences(self) -> np.ndarray:
        """Return by how much each row moves the figure, to first order. This is the delta method."""
        totals = np.asarray(self.totals)
        weights = np.asarray(self.weights)
        residuals = (totals - weights * totals.sum() / weights.sum()) / weights.sum()
        return residuals * self.value if self.is_exponential else residuals


@dataclass(frozen=True)
class RowScores:
    """The terms of all figures that come from the same rows. It is one line of `scores.jsonl`."""

    ids: list[str]  # of the rows: equal for rows with the same content
    metrics: dict[str, Terms] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {"ids": self.ids, "metrics": {name: terms._asdict() for name, terms in self.metrics.items()}}

    @classmethod
    def from_json(cls, line: dict[str, Any]) -> "RowScores":
        return cls(line["ids"], {name: Terms(**terms) for name, terms in line["metrics"].items()})


@dataclass
class Results:
    """What an evaluation has found."""

    figures: Metrics = field(default_factory=dict)
    scores: list[RowScores] = field(default_factory=list)

    def add(self, figures: Metrics, *scores: RowScores) -> None:
        """Add more results. A figure that is there already, as `val/count` may be, stays."""
        for name, value in figures.items():
            self.figures.setdefault(name, value)
        self.scores += scores
