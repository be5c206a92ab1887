"""Filling a step with groups whose responses differ in their scores, as DAPO and POLARIS do."""

import logging
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import cycle, islice

from nemo_rl.config.rollouts import DynamicSamplingConfig
from nemo_rl.errors import NoSamples, UserError
from nemo_rl.metrics import Metrics
from nemo_rl.rollouts.episode import Episode, Group

log = logging.getLogger("nemo_rl")


@dataclass(frozen=True)
class DynamicSampling:
    options: DynamicSamplingConfig
    groups: int  # in a step
    key: str

    def check(self, metrics: Collection[str]) -> None:
        """`metrics` are those that the rewards gave on trial."""
        if self.options.mode != "none" and self.options.metric != "reward" and self._part not in metrics:
            raise self._lacking(metrics, "the reward")

    def __call__(self, next_round: Callable[[], list[Group]]) -> tuple[list[Group], Metrics]:
        """Groups are taken in the order of their prompts, so that quick ones have no edge."""
        own = self.options
        if own.mode == "none":
            return next_round(), {}
        enough = self.groups if own.mode == "filter" else math.ceil(round(own.min_replace_ratio * self.groups, 9))
        varied, flat, rounds = list[Group](), list[Group](), 0
        while len(varied) < enough and rounds < own.max_rounds:
            for group in next_round():
                (varied if len(set(map(self._score, group))) > 1 else flat).append(group)
            rounds += 1
        if not varied:
            raise NoSamples(
                f"{self.key}: in {rounds} rounds (max_rounds), the responses to each of {len(flat)} prompts all had "
                f"the same {own.metric}, such as {self._score(flat[-1][0]):g}. The prompts are too hard or too easy "
                "by now, or the reward cannot tell responses apart."
            )
        if len(varied) < enough:
            log.warning("%s found %d of %d groups in its %d rounds.", self.key, len(varied), enough, rounds)
        chosen = cycle(varied) if own.mode == "replace" else cycle([*varied, *flat])
        metrics = {"sampling_rounds": rounds, "filtered_groups": len(flat) / (len(flat) + len(varied))}
        return list(islice(chosen, self.groups)), metrics

    @property
    def _part(self) -> str:
        return f"reward/{self.options.metric.removeprefix('reward/')}"

    def _score(self, episode: Episode) -> float:
        if self.options.metric == "reward":
            return episode.metrics.get("reward_before_penalty", episode.reward)
        if self._part not in episode.metrics and not episode.metrics.get("reward_timeouts"):
            raise self._lacking(episode.metrics, f"the reward of {episode.task.location}")
        return episode.metrics.get(self._part, 0.0)

    def _lacking(self, metrics: Collection[str], whose: str) -> UserError:
        parts = ", ".join(["reward", *sorted(m.removeprefix("reward/") for m in metrics if m.startswith("reward/"))])
        return UserError(f"{self.key}.metric: {whose} has no part {self.options.metric!r}. It has: {parts}.")
