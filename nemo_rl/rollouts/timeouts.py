"""Responses on which a reward ran out of time, or with which the policy forfeited its episode."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from nemo_rl.metrics import Metrics
from nemo_rl.rollouts.episode import Episode


def with_timeouts_last(episodes: Sequence[Episode]) -> list[Episode]:
    """Lower the reward of each timed-out or forfeited episode to the lowest that any other has.

    The missing score counts as 0, which among negative rewards would teach the policy to make the reward slow, or
    to give up.
    """
    lowest = min((episode.reward for episode in episodes if not episode.has_timed_out), default=None)
    if lowest is None:
        return list(episodes)
    return [
        replace(episode, reward=lowest, metrics=episode.metrics | {"reward": lowest})
        if episode.ranks_last and episode.reward > lowest
        else episode
        for episode in episodes
    ]


def timeout_share(episodes: Sequence[Episode]) -> Metrics:
    """Return the share of these episodes that timed out, if any did."""
    share = fmean(episode.has_timed_out for episode in episodes)
    return {"timed_out": share} if share else {}
