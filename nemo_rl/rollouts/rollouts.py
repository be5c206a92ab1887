"""Groups of episodes, sampled with the newest weights."""

import asyncio
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from nemo_rl.data.task import Task
from nemo_rl.environments.reward_model import Judge
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.weight_sync import sync_weights
from nemo_rl.rollouts.episode import Episode, Player
from nemo_rl.seeds import derive_seed

T = TypeVar("T")


class Rollouts:
    def __init__(self, player: Player, policy: Policy, seed: int, judge: Judge | None = None) -> None:
        self._player = player
        self._policy = policy
        self._seed = seed
        self._judge = judge
        self._version = 0

    def publish(self, version: int) -> None:
        """Give the engines the policy's weights."""
        self._version = version
        sync_weights(self._policy, self._player.generation, version)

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

        if not self._player.generation.awake:  # a reward model or a save has had its devices
            self.publish(self._version)
        episodes = run_coroutine(everything())
        if self._judge is None:
            return episodes
        scores = self._judge([(episode.task, episode.response) for episode in episodes])
        return [
            replace(episode, reward=score.value, metrics=episode.metrics | score.metrics | {"reward": score.value})
            for episode, score in zip(episodes, scores, strict=True)
        ]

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


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook's own loop has this thread
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, coroutine).result()
    return asyncio.run(coroutine)
