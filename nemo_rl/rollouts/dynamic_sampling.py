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
    """Chooses a step's groups, and samples more rounds until enough of them have responses that score differently.

    A group whose responses all score the same has no advantage to learn from.

    Attributes:
        options: The config's `dynamic_sampling` section.
        groups: The number of groups in a step.
        key: That section's key, for messages.
    """

    options: DynamicSamplingConfig
    groups: int
    key: str

    def check(self, metrics: Collection[str]) -> None:
        """Refuse a `metric` that is not among the metrics which the rewards gave in a trial before the run."""
        if self.options.mode != "none" and self.options.metric != "reward" and self._metric_name not in metrics:
            raise self._missing_part_error(metrics, "the reward")

    def __call__(self, next_round: Callable[[], list[Group]]) -> tuple[list[Group], Metrics]:
        """Return the step's groups and the metrics of choosing them. `next_round` samples one round of groups.

        Groups are taken in the order of their prompts, so that those which finish sooner are not favoured.
        """
        options = self.options
        if options.mode == "none":
            return next_round(), {}
        if options.mode == "filter":
            needed = self.groups
        else:
            needed = math.ceil(round(options.min_replace_ratio * self.groups, 9))  # rounding undoes a float's error

        varied: list[Group] = []
        uniform: list[Group] = []
        rounds = 0
        while len(varied) < needed and rounds < options.max_rounds:
            for group in next_round():
                scores = {self._score(episode) for episode in group}
                if len(scores) > 1:
                    varied.append(group)
                else:
                    uniform.append(group)
            rounds += 1

        if not varied:
            raise NoSamples(
                f"{self.key}: in {rounds} rounds (max_rounds), the responses to each of {len(uniform)} prompts all had "
                f"the same {options.metric}, such as {self._score(uniform[-1][0]):g}. The prompts are too hard or too "
                "easy by now, or the reward cannot tell responses apart."
            )
        if len(varied) < needed:
            log.warning("%s found %d of %d groups in its %d rounds.", self.key, len(varied), needed, rounds)

        # `replace` fills the step with repeats of the varied groups, and `filter` with the uniform ones.
        candidates = varied if options.mode == "replace" else [*varied, *uniform]
        chosen = list(islice(cycle(candidates), self.groups))
        return chosen, {"sampling_rounds": rounds, "filtered_groups": len(uniform) / (len(uniform) + len(varied))}

    @property
    def _metric_name(self) -> str:
        return f"reward/{self.options.metric.removeprefix('reward/')}"

    def _score(self, episode: Episode) -> float:
        """Return the value by which a group's responses are compared."""
        if self.options.metric == "reward":
            return episode.metrics.get("reward_before_penalty", episode.reward)
        if self._metric_name not in episode.metrics and not episode.metrics.get("reward_timeouts"):
            raise self._missing_part_error(episode.metrics, f"the reward of {episode.task.location}")
        return episode.metrics.get(self._metric_name, 0.0)

    def _missing_part_error(self, metrics: Collection[str], whose: str) -> UserError:
        names = sorted(name.removeprefix("reward/") for name in metrics if name.startswith("reward/"))
        parts = ", ".join(["reward", *names])
        return UserError(f"{self.key}.metric: {whose} has no part {self.options.metric!r}. It has: {parts}.")
