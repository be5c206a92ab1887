"""Each step's episodes, begun up to `max_staleness` steps before they are trained."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from nemo_rl.data.order import Order
from nemo_rl.data.task import Task
from nemo_rl.metrics import Metrics
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.rollouts.dynamic_sampling import DynamicSampling
from nemo_rl.rollouts.episode import Episode, Group
from nemo_rl.rollouts.rollouts import Hold, PendingRound, Rollouts
from nemo_rl.rollouts.shaping import Shaping
from nemo_rl.rollouts.timeouts import with_timeouts_last


@dataclass(frozen=True)
class Stages:
    """How a step's groups are drawn, shaped and chosen."""

    samplings: tuple[Sampling, ...]  # one for each response to a prompt
    greedy: Sampling | None  # for one more, which is only a baseline
    shaping: Shaping
    choosing: DynamicSampling


@dataclass
class Buffer:
    """Samples the training data in rounds of prompts. A step takes the next round, or with dynamic sampling several.

    The trainer waits for a round however slow it is. So no episode is overtaken, and none grows older than the bound.
    """

    rollouts: Rollouts
    tasks: Sequence[Task]
    order: Order
    stages: Stages
    max_staleness: float
    last_step: int
    _rows: deque[list[int]] = field(default_factory=deque)  # of the rounds to come that have been drawn
    _pending: deque[PendingRound] = field(default_factory=deque)  # of the first of those
    _hold: Hold | None = None  # on the last of those, if only a share of it may be so far ahead
    _extra_rounds: int = 0  # so far, beyond one for each step
    _last_taken: int = 0  # the step

    def take(self, step: int) -> tuple[list[Episode], Metrics]:
        """Return the scored episodes of one step, waiting for any that are still being sampled."""
        stages = self.stages
        earned: list[float] = []

        def next_round() -> list[Group]:
            if step == self._last_taken:  # so that another round of one step has seeds of its own
                self._extra_rounds += 1
            self._last_taken = step
            groups = self._play_round(step)
            own = [[episode.reward for episode in group[: len(stages.samplings)]] for group in groups]
            self.order.feed_back(list(map(fmean, own)))
            earned.extend(reward for rewards in own for reward in rewards)
            return [self._with_baseline(stages.shaping(group)) for group in groups]

        groups, metrics = stages.choosing(next_round)
        episodes = [replace(e, group=index) for index, own in enumerate(groups) for e in stages.shaping.masked(own)]
        episodes = with_timeouts_last(episodes)  # again, as shaping and further rounds may have brought lower rewards
        if metrics or stages.shaping.changes_rewards:
            metrics = metrics | {"raw_reward": fmean(earned)}
        return episodes, metrics

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data. Episodes in flight are not saved: their tasks are sampled again."""
        return {"order": self.order.state_dict(), "pending": list(self._rows), "extra_rounds": self._extra_rounds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.order.load_state_dict(state["order"])
        self._rows = deque(state["pending"])
        self._extra_rounds = state["extra_rounds"]

    def _play_round(self, step: int) -> list[Group]:
        samplings = [*self.stages.samplings, *filter(None, [self.stages.greedy])]
        rounds_ahead = min(self.max_staleness, max(0, self.last_step - step))
        if self._hold:
            self._hold.release()
            self._hold = None
        for ahead in range(len(self._pending), math.ceil(rounds_ahead) + 1):
            if ahead == len(self._rows):
                self._rows.append(self.order.next_step())
            tasks = [self.tasks[row] for row in self._rows[ahead]]
            if ahead > rounds_ahead:
                self._hold = Hold(first_group=int(round(rounds_ahead % 1 * len(tasks), 6)))  # 0.29 x 100 is 28.99...
            occasion = f"step {step + self._extra_rounds + ahead}"
            self._pending.append(self.rollouts.begin(tasks, samplings, occasion, hold=self._hold))
        episodes = self.rollouts.finish(self._pending.popleft())
        size = len(samplings)
        self._rows.popleft()  # only now, so that a run which stops here plays them again
        return [episodes[first : first + size] for first in range(0, len(episodes), size)]

    def _with_baseline(self, group: Group) -> Group:
        if not self.stages.greedy:
            return group
        *sampled, greedy = group
        return [replace(episode, metrics=episode.metrics | {"greedy_reward": greedy.reward}) for episode in sampled]
