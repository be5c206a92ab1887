"""Groups of episodes, sampled with the newest weights."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from nemo_rl.data.task import Task
from nemo_rl.environments.reward_model import Judge
from nemo_rl.metrics import Metrics
from nemo_rl.models.generation.interface import EngineLost, Sampling
from nemo_rl.models.weight_sync import WeightSync
from nemo_rl.rollouts.episode import Episode, Player
from nemo_rl.seeds import derive_seed


class Begun(NamedTuple):
    episodes: Future[list[Episode]]
    again: Callable[[], "Begun"]


class Rollouts:
    def __init__(self, player: Player, sync: WeightSync, seed: int, judge: Judge | None, version: int) -> None:
        self.generation = player.generation
        self._player = player
        self._sync = sync
        self._seed = seed
        self._judge = judge
        self._version = version
        self._waited_seconds = 0.0

    def publish(self, version: int) -> None:
        """Give the engines the policy's weights."""
        self._version = version
        self._sync.publish(version)

    def play(self, tasks: Sequence[Task], sampling: Sampling, group_size: int, occasion: str) -> list[Episode]:
        return self.finish(self.begin(tasks, sampling, group_size, occasion))

    def begin(self, tasks: Sequence[Task], sampling: Sampling, group_size: int, occasion: str) -> Begun:
        """All episodes at once, so that rewards are computed while the engine samples."""

        async def everything() -> list[Episode]:
            episodes = [
                asyncio.create_task(
                    self._player.play(task, sampling, occasion, group, derive_seed(self._seed, occasion, group, i))
                )
                for group, task in enumerate(tasks)
                for i in range(group_size)
            ]
            try:
                return await asyncio.gather(*episodes)
            finally:
                for episode in episodes:
                    episode.cancel()

        if not self.generation.awake:  # it is new, or a reward model or a save has had its devices
            self.publish(self._version)
        return Begun(
            self.generation.loop.start(everything()), partial(self.begin, tasks, sampling, group_size, occasion)
        )

    def finish(self, begun: Begun) -> list[Episode]:
        start = time.perf_counter()
        episodes = self._outlasting_engines(begun)
        self._waited_seconds += time.perf_counter() - start
        if self._judge is None:
            return episodes
        scores = self._judge([(episode.task, episode.response) for episode in episodes])
        return [e.rewarded(score.value, score.metrics) for e, score in zip(episodes, scores, strict=True)]

    def _outlasting_engines(self, begun: Begun) -> list[Episode]:
        """After a loss all episodes are played again. With only the rest, an engine would batch and round otherwise."""
        if not (self.generation.awake or begun.episodes.done()):
            self.publish(self._version)
        try:
            return self.generation.loop.wait(begun.episodes)
        except EngineLost:
            pass  # outside this clause, a later error is not chained to it
        episodes = self._outlasting_engines(begun.again())
        return [replace(e, metrics=e.metrics | {"engine_retries": e.metrics["engine_retries"] + 1}) for e in episodes]

    @contextmanager
    def timing_idleness(self, times: Metrics) -> Iterator[None]:
        """For how much of the block the trainer waits for episodes, and a replica has nothing to sample."""
        start, waited, busy = time.perf_counter(), self._waited_seconds, self.generation.busy_seconds
        yield
        times["time/trainer_idle"] = self._waited_seconds - waited
        times["time/engine_idle"] = max(0.0, time.perf_counter() - start - (self.generation.busy_seconds - busy))

    def record(self, episode: Episode) -> dict[str, Any]:
        """An episode as a row of the run folder."""
        return {
            "group": episode.group,
            "prompt": self._player.renderer.text(episode.prompt, special_tokens=True),
            "response": episode.response,
            "answer": episode.task.answer,
            "reward": episode.reward,
            "stop_reason": episode.stop_reason,
        }
