"""Responses on which a reward ran out of time, or with which the policy forfeited its episode."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from nemo_rl.metrics import Metrics
from nemo_rl.rollouts.episode import Episode


def with_failures_last(episodes: Sequence[Episode]) -> list[Episode]:
    """Lower the reward of each timed-out or forfeited episode to the lowest that any other has.

    The missing score counts as 0, which among negative rewards would teach the policy to make the reward slow, or
    to give up.
    """
    episodes = _with_early_stops_forfeited(episodes)
    lowest = min((episode.reward for episode in episodes if not episode.has_timed_out), default=None)
    if lowest is None:
        return list(episodes)
    return [
        replace(episode, reward=lowest, metrics=episode.metrics | {"reward": lowest})
        if episode.ranks_last and episode.reward > lowest
        else episode
        for episode in episodes
    ]


def scores_of_a_part(episodes: Sequence[Episode], name: str, weight: float) -> list[float]:
    """Return each episode's score in one part of its reward, for an estimator that reads the parts and not their sum.

    It is 0 where that part gave none. A timed-out or forfeited episode gets the worst, as `with_failures_last` has it.
    """
    scores = [episode.metrics.get(f"reward/{name}", 0.0) for episode in episodes]
    worst = max(scores) if weight < 0 else min(scores)
    return [worst if episode.ranks_last else score for episode, score in zip(episodes, scores, strict=True)]


def _with_early_stops_forfeited(episodes: Sequence[Episode]) -> list[Episode]:
    """Forfeit each episode that the policy stopped itself, if another of its group shows that the task has an end.

    One episode cannot tell: an OpenEnv server may never end any, and then stopping is the only way to answer.
    """
    with_an_end = {episode.group for episode in episodes if episode.metrics.get("env/ended_by_server")}
    return [
        replace(episode, metrics=episode.metrics | {"env/forfeited": 1.0})
        if episode.metrics.get("env/ended_by_policy") and episode.group in with_an_end
        else episode
        for episode in episodes
    ]


def timeout_share(episodes: Sequence[Episode]) -> Metrics:
    """Return the share of these episodes that timed out, if any did."""
    share = fmean(episode.has_timed_out for episode in episodes)
    return {"timed_out": share} if share else {}
