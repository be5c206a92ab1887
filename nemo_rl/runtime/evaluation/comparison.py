"""Comparing two evaluations row by row, with a confidence interval for each difference."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nemo_rl.errors import UserError
from nemo_rl.metrics import Metrics, is_count
from nemo_rl.runtime.evaluation.results import RowScores, Terms
from nemo_rl.runtime.evaluation.statistics import standard_error, t_quantile
from nemo_rl.tracking.run_folder import RunFolder

# These describe another figure, or the size of the data.
_NOT_COMPARED = ("/count", "/loss_tokens", "/accuracy_low", "/accuracy_high", "_stderr")
_ROUNDING = 1e-12  # relative to the figures


class Difference(NamedTuple):
    """One figure in two evaluations."""

    first: float
    second: float
    difference: float  # the second minus the first
    interval: tuple[float, float] | None  # 95%, for the difference
    rows: int  # that were paired
    remark: str = ""  # why there is no interval


def compare(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> dict[str, Difference]:
    """Compare two evaluations of the same rows, and return each figure that both have by its name.

    Each result has the figure in the `first` and in the `second`, their `difference`, which is the second minus the
    first, and a paired 95% `interval` for it over so many `rows`. If the interval is None, `remark` says why.

    Args:
        first: The `logger.log_dir` of one evaluation.
        second: That of the other.

    Example:
        low, high = nemo_rl.compare("results/eval-sft", "results/eval-grpo")["val/accuracy"].interval
    """
    one = _Evaluation(first)
    other = _Evaluation(second)
    shared = [name for name in one.figures if name in other.figures]
    _require_the_same_rows(one, other)
    differences = {}
    for name in shared:
        if not (name.endswith(_NOT_COMPARED) or is_count(name.rpartition("/")[2])):
            differences[name] = _difference(name, one, other)
    if not any(name in one.scores and name in other.scores for name in differences):
        raise UserError(f"{one.path} and {other.path} have no metric in common that was measured row by row.")
    return differences


class _Evaluation:
    """The figures in an evaluation's folder, and the rows' scores behind each."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        folder = RunFolder(self.path)
        algorithm = folder.owner().get("algorithm")
        if not algorithm:
            raise UserError(f"{path} is not the folder of an evaluation: it has no run.json")
        if algorithm != "eval":
            raise UserError(
                f"{path} holds a run of {algorithm}. Evaluate it with `nemo-rl eval policy.model_name={path} ...`, "
                "and compare the folder that this writes."
            )
        history = folder.history()
        if not (history and folder.scores.exists()):
            raise UserError(f"{path} has no scores of single rows. It did not finish, or is of an earlier release.")
        self.figures: Metrics = {
            name: math.nan if value is None else value for name, value in history[-1].items() if name.startswith("val/")
        }
        try:
            lines = list(map(RowScores.from_json, folder.read_scores()))
        except (KeyError, TypeError, AttributeError):
            raise UserError(f"{folder.scores} is not as `nemo-rl eval` wrote it") from None
        self.scores = {name: line for line in lines for name in line.metrics}


def _require_the_same_rows(one: _Evaluation, other: _Evaluation) -> None:
    for name in (name for name in one.scores if name in other.scores):
        ours = set(one.scores[name].ids)
        theirs = set(other.scores[name].ids)
        if ours != theirs:
            raise UserError(
                f"{name.removeprefix('val/')} was measured on other rows in {one.path} ({len(ours):,}) than in "
                f"{other.path} ({len(theirs):,}); they share {len(ours & theirs):,}. Evaluate both on the same data, "
                "with the same eval.max_samples and eval.seed, and with limits on length that drop the same rows."
            )


def _difference(name: str, one: _Evaluation, other: _Evaluation) -> Difference:
    first = one.figures[name]
    second = other.figures[name]
    plain = Difference(first, second, second - first, interval=None, rows=0)
    if name not in one.scores or name not in other.scores:
        return plain._replace(remark="not a mean over rows")

    ours = _by_id(one.scores[name], name)
    theirs = _by_id(other.scores[name], name)
    is_counted = (np.asarray(ours.weights) > 0) | (np.asarray(theirs.weights) > 0)
    rows = int(is_counted.sum())
    plain = plain._replace(rows=rows)
    if ours.is_per_token and ours.weights != theirs.weights:
        return plain._replace(remark="over different tokens")
    if not math.isfinite(plain.difference):
        return plain._replace(remark="not finite")
    if rows < 2:
        return plain._replace(remark="too few rows")
    # A perplexity is compared by its logarithm, which is a loss, so that the intervals of the two agree.
    ours, theirs = (terms._replace(is_exponential=False) for terms in (ours, theirs))
    error = standard_error((theirs.influences() - ours.influences())[is_counted])
    if error <= _ROUNDING * max(abs(ours.value), abs(theirs.value)):  # an interval of no width would claim certainty
        return plain._replace(remark="all rows differ alike" if plain.difference else "no row differs")
    bounds = theirs.value - ours.value + t_quantile(rows - 1) * error * np.array([-1, 1])
    if one.scores[name].metrics[name].is_exponential:
        bounds = first * np.expm1(bounds)
    return plain._replace(interval=(float(bounds[0]), float(bounds[1])))


def _by_id(scores: RowScores, name: str) -> Terms:
    """Return a figure's terms in the order of the rows' ids. Copies of a row are not independent, so they are one."""
    terms = scores.metrics[name]
    _, positions = np.unique(scores.ids, return_inverse=True)
    totals = np.bincount(positions, terms.totals).tolist()
    weights = np.bincount(positions, terms.weights).tolist()
    return terms._replace(totals=totals, weights=weights)
