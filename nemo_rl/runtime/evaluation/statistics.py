"""The statistics of an evaluation: confidence intervals, pass@k and majority@N."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance

import numpy as np

_Z = NormalDist().inv_cdf(0.975)


def confidence_interval(shares: Sequence[float], responses: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for the accuracy, from each prompt's share of right responses.

    Responses to one prompt are correlated, so the interval uses an effective sample size. `responses` is the number of
    responses to each prompt.
    """
    mean = fmean(shares)
    variance = pvariance(shares)
    effective_responses = min(responses, mean * (1 - mean) / variance) if variance else 1
    trials = len(shares) * effective_responses
    center = mean + _Z**2 / (2 * trials)
    radius = _Z * math.sqrt(mean * (1 - mean) / trials + _Z**2 / (4 * trials**2))
    scale = 1 + _Z**2 / trials
    # At either end the formula leaves only a rounding error, such as 3e-17.
    low = 0.0 if mean == 0 else max(0.0, (center - radius) / scale)
    high = 1.0 if mean == 1 else min(1.0, (center + radius) / scale)
    return low, high


def t_quantile(degrees: int) -> float:
    """Return the 97.5th percentile of Student's t with so many degrees of freedom."""
    # With t = sqrt(degrees) tan(angle), the density of the angle is proportional to cos(angle) ** (degrees - 1).
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 20_001)
    density = np.cos(angles) ** (degrees - 1)
    mass = np.cumsum(density[:-1] + density[1:])
    return math.sqrt(degrees) * math.tan(np.interp(0.95, mass / mass[-1], angles[1:]))


def standard_error(influences: np.ndarray) -> float:
    """Return the standard error of a figure, from each row's influence on it. Those add up to 0."""
    count = len(influences)
    return math.sqrt(float(np.square(influences).sum()) * count / (count - 1))


def pass_at(k: int, right: Sequence[bool]) -> float:
    """Return the chance that k of these responses include a right one (Chen et al. 2021)."""
    return 1 - math.comb(len(right) - sum(right), k) / math.comb(len(right), k)


def majority_vote(votes: Sequence[int | None], right: Sequence[bool]) -> float:
    """Return whether the commonest answer is right. Tied answers share the result.

    Args:
        votes: For each response, a number that responses with the same answer share, or None if it has no answer.
        right: Whether each response is right.
    """
    voters = defaultdict(list)
    for vote, is_right in zip(votes, right, strict=True):
        if vote is not None:
            voters[vote].append(is_right)
    if not voters:
        return 0.0
    most = max(map(len, voters.values()))
    return fmean(fmean(group) for group in voters.values() if len(group) == most)
