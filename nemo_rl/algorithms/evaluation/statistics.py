"""Figures from which of each prompt's responses are right."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance

_Z = NormalDist().inv_cdf(0.975)


def confidence_interval(shares: Sequence[float], responses: int) -> tuple[float, float]:
    """Wilson's 95% interval for the mean of the prompts' shares of right responses.

    A prompt's responses are not independent, so they count as many trials as the spread between prompts bears out.
    """
    mean, spread = fmean(shares), pvariance(shares)
    trials = len(shares) * (min(responses, mean * (1 - mean) / spread) if spread else 1)
    center = mean + _Z**2 / (2 * trials)
    radius = _Z * math.sqrt(mean * (1 - mean) / trials + _Z**2 / (4 * trials**2))
    scale = 1 + _Z**2 / trials
    return max(0.0, (center - radius) / scale), min(1.0, (center + radius) / scale)


def pass_at(k: int, right: Sequence[bool]) -> float:
    """The chance that k of these responses hold a right one (Chen et al. 2021)."""
    return 1 - math.comb(len(right) - sum(right), k) / math.comb(len(right), k)


def majority_vote(answers: Sequence[str], right: Sequence[bool]) -> float:
    """Whether the commonest answer is right. Tied answers share the vote, and a response with none abstains."""
    votes = defaultdict(list)
    for answer, is_right in zip(answers, right, strict=True):
        if answer:
            votes[answer].append(is_right)
    most = max(map(len, votes.values()), default=0)
    return fmean(fmean(voters) for voters in votes.values() if len(voters) == most) if votes else 0.0
