"""What a step's episodes say of the policy, before anything is learned from them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev
from typing import Any

from nemo_rl.batch import Batch
from nemo_rl.metrics import Metrics, combine
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.rollouts import Rollouts
from nemo_rl.rollouts.timeouts import timeout_share


def describe_samples(episodes: Sequence[Episode], step: int, has_a_reward: bool) -> Metrics:
    lengths, ages = [len(e.tokens) for e in episodes], [step - 1 - e.version for e in episodes]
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


def rollout_rows(rollouts: Rollouts, episodes: Sequence[Episode], batch: Batch, step: int) -> Iterator[dict[str, Any]]:
    """A response's advantage is that of its first token."""
    advantages = batch.trained_only().split("advantages")
    for episode, samples in zip(episodes, batch.episodes(), strict=True):
        parts = {key: value for key, value in episode.metrics.items() if key.startswith("reward/")}
        own = {"advantage": float(advantages[samples[0]][0]), "staleness": step - 1 - episode.version}
        yield rollouts.record(episode) | own | parts | ({"masked": True} if episode.masked else {})
