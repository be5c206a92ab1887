"""Each step's episodes, begun up to `max_staleness` steps before they are trained."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from nemo_rl.data.order import Order
from nemo_rl.data.task import Task
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.rollouts import Begun, Rollouts


@dataclass
class Buffer:
    """A step trains on the tasks that the order gave it, however slow they are: the trainer waits for them. So no
    episode is dropped or overtaken, and none grows older than the bound."""

    rollouts: Rollouts
    tasks: Sequence[Task]
    order: Order
    sampling: Sampling
    group_size: int
    max_staleness: int
    last_step: int
    _rows: deque[list[int]] = field(default_factory=deque)  # of the steps to come that have been drawn
    _begun: deque[Begun] = field(default_factory=deque)  # of the first of those

    def take(self, step: int) -> list[Episode]:
        """The engines have the weights of the step before."""
        for ahead in range(len(self._begun), min(self.max_staleness, self.last_step - step) + 1):
            if ahead == len(self._rows):
                self._rows.append(self.order.next_step())
            tasks = [self.tasks[row] for row in self._rows[ahead]]
            self._begun.append(self.rollouts.begin(tasks, self.sampling, self.group_size, f"step {step + ahead}"))
        self._rows.popleft()
        episodes, size = self.rollouts.finish(self._begun.popleft()), self.group_size
        self.order.feed_back([fmean(e.reward for e in episodes[i : i + size]) for i in range(0, len(episodes), size)])
        return episodes

    def state_dict(self) -> dict[str, Any]:
        """The episodes in flight are not saved: their tasks are played again."""
        return {"order": self.order.state_dict(), "pending": list(self._rows)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.order.load_state_dict(state["order"])
        self._rows = deque(state.get("pending", ()))
