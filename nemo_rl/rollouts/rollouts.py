"""Groups of episodes, sampled with the newest weights."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from nemo_rl.config.environment import Scope
from nemo_rl.data.media import payloads, without_markers
from nemo_rl.data.task import Message, Task
from nemo_rl.environments.calling import together
from nemo_rl.environments.interface import text_of
from nemo_rl.environments.rewards import Rewards
from nemo_rl.metrics import Metrics
from nemo_rl.models.generation.interface import EngineLost, Sampling
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.weight_sync import WeightSync
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.runner import EpisodeRunner
from nemo_rl.rollouts.timeouts import with_timeouts_last
from nemo_rl.seeds import derive_seed


class Begun(NamedTuple):
    episodes: Future[list[Episode]]
    again: Callable[[], "Begun"]


class Rollouts:
    def __init__(
        self, runner: EpisodeRunner, sync: WeightSync, seed: int, rewards: Rewards, judge: Policy | None, version: int
    ) -> None:
        """`judge` is the reward model, if the rewards have one."""
        self.generation = runner.stage.generation
        self._runner = runner
        self._sync = sync
        self._seed = seed
        self.rewards, self._judge = rewards, judge
        self._version = version
        self._waited_seconds = 0.0

    def publish(self, version: int) -> None:
        """Give the engines the policy's weights."""
        self._version = version
        self._sync.publish(version)

    def play(self, tasks: Sequence[Task], sampling: Sampling, group_size: int, occasion: str) -> list[Episode]:
        return self.finish(self.begin(tasks, [sampling] * group_size, occasion))

    def begin(self, tasks: Sequence[Task], samplings: Sequence[Sampling], occasion: str) -> Begun:
        """An episode of each task with each sampling. All at once, so that rewards are computed meanwhile."""

        async def episode(task: Task, group: int, member: int) -> Episode:
            seed = derive_seed(self._seed, occasion, group, member)
            played = await self._runner.play(task, samplings[member], occasion, group, seed)
            return (await self._scored([played], "response"))[0]

        async def group(task: Task, index: int) -> list[Episode]:
            return await self._scored(await together(episode(task, index, i) for i in range(len(samplings))), "group")

        async def everything() -> list[Episode]:
            groups = await together(group(task, index) for index, task in enumerate(tasks))
            return await self._scored([each for own in groups for each in own], "batch")

        if not self.generation.awake:  # it is new, or a reward model or a save has had its devices
            self.publish(self._version)
        return Begun(self.generation.loop.start(everything()), partial(self.begin, tasks, samplings, occasion))

    def finish(self, begun: Begun) -> list[Episode]:
        start = time.perf_counter()
        episodes = self._outlasting_engines(begun)
        self._waited_seconds += time.perf_counter() - start
        if self._judge is not None:
            scores = self.rewards.judge(self._judge, list(map(self._runner.exchange, episodes)))
            episodes = list(map(Episode.rewarded, episodes, scores))
        return with_timeouts_last(episodes)

    async def _scored(self, episodes: list[Episode], scope: Scope) -> list[Episode]:
        if not self.rewards.has_functions_of(scope):
            return episodes
        scores = await self.rewards.score(list(map(self._runner.exchange, episodes)), scope)
        return list(map(Episode.rewarded, episodes, scores))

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
        contexts = (turn.context for turn in episode.turns if self._runner.stage.renderer.template.processor)
        media = payloads(token for context in contexts for token in context).values()
        return {
            "group": episode.group,
            "prompt": self._runner.stage.renderer.template.decode(episode.prompt),
            "response": episode.response,
            "answer": episode.task.answer,
            "reward": episode.reward,
            "stop_reason": episode.stop_reason,
            **({"timed_out": True} if episode.has_timed_out else {}),
            **({"transcript": self._transcript(episode)} if episode.earlier else {}),
            **({"media": list(media)} if media else {}),
        }

    def _transcript(self, episode: Episode) -> list[Message]:
        """Return the episode's messages, each with the whole of its text."""
        return [
            {key: message[key] for key in ("role", "name", "tool_call_id") if key in message}
            | {"content": without_markers(text_of(message))}
            for message in self._runner.exchange(episode).transcript
        ]
