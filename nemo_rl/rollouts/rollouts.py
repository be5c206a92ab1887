"""Each step's episodes, sampled with the newest weights."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nemo_rl.data.order import RowOrder
from nemo_rl.data.task import Task
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.weight_sync import sync_weights
from nemo_rl.rollouts.episode import Episode, Player
from nemo_rl.seeds import derive_seed


class Rollouts:
    def __init__(
        self, player: Player, tasks: Sequence[Task], order: RowOrder, sampling: Sampling, group_size: int, seed: int
    ) -> None:
        self._player = player
        self._tasks = tasks
        self._order = order
        self._sampling = sampling
        self._group_size = group_size
        self._seed = seed

    def collect(self, step: int) -> list[Episode]:
        """A group of episodes for each of the step's tasks."""
        tasks = [self._tasks[row] for row in self._order.next_step()]
        return self.play(tasks, self._sampling, self._group_size, f"step {step}")

    def play(self, tasks: Sequence[Task], sampling: Sampling, group_size: int, occasion: str) -> list[Episode]:
        """All episodes at once, so that rewards are computed while the engine samples."""

        async def everything() -> list[Episode]:
            return await asyncio.gather(
                *(
                    self._player.play(task, sampling, seed=derive_seed(self._seed, occasion, group, i), group=group)
                    for group, task in enumerate(tasks)
                    for i in range(group_size)
                )
            )

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # a notebook's own loop has this thread
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, everything()).result()
        return asyncio.run(everything())

    def publish(self, policy: Policy, version: int) -> None:
        sync_weights(policy, self._player.generation, version)

    def record(self, episode: Episode) -> dict[str, Any]:
        """An episode as a row of the run folder."""
        return {
            "group": episode.group,
            "prompt": self._player.renderer.text(episode.prompt, special_tokens=True),
            "response": episode.response,
            "answer": episode.task.answer,
            "reward": episode.reward,
            "stop_reason": episode.completion.stop_reason,
        }

    def state_dict(self) -> dict[str, int]:
        return self._order.state_dict()

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._order.load_state_dict(state)
