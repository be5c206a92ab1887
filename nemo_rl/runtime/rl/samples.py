"""What a step's episodes say of the policy, before anything is learned from them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from nemo_rl.metrics import Metrics, combine
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.failures import timeout_share
from nemo_rl.rollouts.rollouts import Rollouts


def describe_samples(episodes: Sequence[Episode], step: int, has_a_reward: bool) -> Metrics:
    """Return the `train/` metrics of a step's episodes: their rewards, lengths, entropy and staleness."""
    lengths = [len(episode.tokens) for episode in episodes]
    ages = [_staleness(episode, step) for episode in episodes]
    metrics = combine(episode.metrics for episode in episodes) | {
        "response_length_min": min(lengths),
        "response_length_max": max(lengths),
        "tokens": sum(lengths) + sum(len(turn.context) for episode in episodes for turn in episode.turns),
        "trained_tokens": sum(len(episode.tokens) for episode in episodes if not episode.masked),
        # A sampled token's surprise is an unbiased estimate, and costs no pass over the vocabulary.
        "entropy": -sum(float(episode.logprobs.sum()) for episode in episodes) / sum(lengths),
        "staleness_mean": fmean(ages),
        "staleness_max": max(ages),
    }
    metrics |= timeout_share(episodes)
    if masked := fmean(episode.masked for episode in episodes):
        metrics["masked_samples"] = masked
    if not has_a_reward:
        del metrics["reward"]
    return metrics | _spread_of_rewards(episodes) if has_a_reward else metrics


def _spread_of_rewards(episodes: Sequence[Episode]) -> Metrics:
    groups = defaultdict(set)
    for episode in episodes:
        groups[episode.group].add(episode.reward)
    no_signal = {"no_signal_groups": fmean(len(rewards) == 1 for rewards in groups.values())}
    return {"reward_std": pstdev(e.reward for e in episodes)} | (no_signal if len(groups) < len(episodes) else {})


def rollout_rows(
    rollouts: Rollouts, episodes: Sequence[Episode], advantages: Mapping[int, float], step: int
) -> Iterator[dict[str, Any]]:
    """Yield each episode as a row of the run folder. `advantages` has those that were computed, by position."""
    for index, episode in enumerate(episodes):
        row = rollouts.record(episode)
        if index in advantages:
            row["advantage"] = advantages[index]
        row["staleness"] = _staleness(episode, step)
        if episode.masked:
            row["masked"] = True
        yield row


def _staleness(episode: Episode, step: int) -> int:
    """Return by how many steps the weights that sampled an episode were behind. They may be of this very step."""
    return max(0, step - 1 - episode.version)
