"""Groups of episodes, sampled with the newest weights."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from nemo_rl.config.environment import Scope
from nemo_rl.data.media import payloads, without_markers
from nemo_rl.data.task import Message, Task
from nemo_rl.environments.calling import gather_or_cancel
from nemo_rl.environments.interface import text_of
from nemo_rl.environments.rewards import Rewards
from nemo_rl.models.generation.interface import Completion, EngineLost, Sampling
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.weight_sync import WeightSync
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.garbage import fewer_collections
from nemo_rl.rollouts.reward_parts import RewardParts
from nemo_rl.rollouts.runner import EpisodeRunner
from nemo_rl.rollouts.timeouts import with_timeouts_last
from nemo_rl.seeds import derive_seed


class Hold:
    """Keeps a round's groups from `first_group` on waiting until it is released."""

    def __init__(self, first_group: int) -> None:
        self.first_group = first_group
        self._released: Future[None] = Future()
        self._released.set_running_or_notify_cancel()  # so that it outlasts a round that is cancelled and begun again

    def release(self) -> None:
        self._released.set_result(None)

    async def wait(self, group: int) -> None:
        """Return once a group may begin."""
        if group >= self.first_group:
            await asyncio.wrap_future(self._released)


class PendingRound(NamedTuple):
    """Episodes that are being sampled, and the call that starts them again if an engine is lost."""

    episodes: Future[list[Episode]]
    again: Callable[[], "PendingRound"]
    size: int  # the number of episodes

    @property
    def is_lost(self) -> bool:
        """Whether it has ended with the loss of an engine."""
        return self.episodes.done() and isinstance(self.episodes.exception(), EngineLost)


class Rollouts:
    """Samples and scores episodes, and keeps the engines' weights those of the policy."""

    def __init__(
        self, runner: EpisodeRunner, sync: WeightSync, seed: int, rewards: Rewards, judge: Policy | None, version: int
    ) -> None:
        """`judge` is the reward model, if the rewards have one."""
        self.generation = runner.stage.generation
        self._runner = runner
        self._sync = sync
        self._seed = seed
        self.rewards, self._judge = rewards, judge
        self._reward_parts = RewardParts(runner.environments.options)
        self._version = version
        self._prompt_text = lru_cache(maxsize=1)(runner.stage.renderer.template.decode)  # a group has one prompt
        self.waited_seconds = 0.0  # for which the trainer has waited for episodes

    def publish(self, version: int) -> None:
        """Give the engines the policy's weights."""
        self._version = version
        self._sync.publish(version)

    def play(
        self, tasks: Sequence[Task], sampling: Sampling, group_size: int, occasion: str, *, scored: bool = True
    ) -> list[Episode]:
        """Sample a group of episodes for each task, and wait for them. `occasion` decides their seeds."""
        pending = self.begin(tasks, [sampling] * group_size, occasion, scored=scored)
        return self.finish(pending) if scored else self._outlasting_engines(pending)

    def stream(
        self, tasks: Sequence[Task], sampling: Sampling, group_size: int, occasion: str, ahead: int
    ) -> Iterator[Episode]:
        """Yield the episodes that `play` would return, each as soon as it and all before it are done.

        Only about `ahead` episodes are under way or waiting for their turn at any time.
        """
        window = max(1, ahead // group_size)
        size = 1 if self._judge is None else window  # a reward model takes turns with the engines
        pending: deque[PendingRound] = deque()
        for start in range(0, len(tasks), size):
            some = [tasks[index] for index in range(start, min(start + size, len(tasks)))]
            pending.append(self.begin(some, [sampling] * group_size, occasion, first_group=start))
            if len(pending) * size >= window:
                yield from self._finish_first(pending)
        while pending:
            yield from self._finish_first(pending)

    def complete(self, prompts: Sequence[tuple[Sequence[int], Sampling]], occasion: str) -> list[Completion]:
        """Continue some tokens, each with its own sampling. There is no chat, environment or reward."""

        async def everything() -> list[Completion]:
            return await gather_or_cancel(
                self.generation.generate(tokens, sampling, derive_seed(self._seed, occasion, index), (occasion, index))
                for index, (tokens, sampling) in enumerate(prompts)
            )

        while True:
            if not self.generation.awake:  # this also replaces lost engines, or gives up on them
                self.publish(self._version)
            with suppress(EngineLost), fewer_collections(len(prompts)):
                return self.generation.loop.run(everything())

    def begin(
        self,
        tasks: Sequence[Task],
        samplings: Sequence[Sampling],
        occasion: str,
        *,
        scored: bool = True,
        first_group: int = 0,
        hold: Hold | None = None,
    ) -> PendingRound:
        """Start an episode of each task with each sampling. Rewards are computed while others are still sampled."""

        async def score(episodes: list[Episode], scope: Scope) -> list[Episode]:
            return await self._scored(episodes, scope) if scored else episodes

        async def episode(task: Task, group: int, member: int) -> Episode:
            seed = derive_seed(self._seed, occasion, group, member)
            played = await self._runner.play(task, samplings[member], occasion, group, seed)
            return (await score([played], "response"))[0]

        async def group(task: Task, index: int) -> list[Episode]:
            if hold:
                await hold.wait(index)
            return await score(await gather_or_cancel(episode(task, index, i) for i in range(len(samplings))), "group")

        async def everything() -> list[Episode]:
            groups = await gather_or_cancel(group(task, index) for index, task in enumerate(tasks, first_group))
            return await score([each for own in groups for each in own], "batch")

        if not self.generation.awake:  # it is new, or a reward model or a save has had its devices
            self.publish(self._version)
        again = partial(self.begin, tasks, samplings, occasion, scored=scored, first_group=first_group, hold=hold)
        return PendingRound(self.generation.loop.start(everything()), again, size=len(tasks) * len(samplings))

    def finish(self, pending: PendingRound) -> list[Episode]:
        """Wait for a round, and have the reward model score it."""
        start = time.perf_counter()
        episodes = self._outlasting_engines(pending)
        self.waited_seconds += time.perf_counter() - start
        if self._judge is not None:
            scores = self.rewards.judge(self._judge, list(map(self._runner.exchange, episodes)))
            episodes = list(map(Episode.rewarded, episodes, scores))
        return with_timeouts_last(episodes)

    def _finish_first(self, pending: deque[PendingRound]) -> list[Episode]:
        """Finish the oldest round. Those that lost their engine start again together, and not one after another."""
        if pending[0].is_lost:
            for _ in range(len(pending)):
                oldest = pending.popleft()
                pending.append(oldest.again() if oldest.is_lost else oldest)
        return self.finish(pending.popleft())

    async def _scored(self, episodes: list[Episode], scope: Scope) -> list[Episode]:
        if not self.rewards.has_functions_of(scope):
            return episodes
        scores = await self.rewards.score(list(map(self._runner.exchange, episodes)), scope)
        return list(map(Episode.rewarded, episodes, scores))

    def _outlasting_engines(self, pending: PendingRound) -> list[Episode]:
        """After a loss all episodes are played again. With only the rest, an engine would batch and round otherwise."""
        if not (self.generation.awake or pending.episodes.done()):
            self.publish(self._version)
        try:
            with fewer_collections(pending.size):
                return self.generation.loop.wait(pending.episodes)
        except EngineLost:
            pass  # outside this clause, a later error is not chained to it
        episodes = self._outlasting_engines(pending.again())
        return [replace(e, metrics=e.metrics | {"engine_retries": e.metrics["engine_retries"] + 1}) for e in episodes]

    def record(self, episode: Episode) -> dict[str, Any]:
        """Return an episode as a row of the run folder."""
        contexts = (turn.context for turn in episode.turns if self._runner.stage.renderer.template.processor)
        media = payloads(token for context in contexts for token in context).values()
        return {
            "group": episode.group,
            "prompt": self._prompt_text(episode.prompt),
            "response": episode.response,
            "answer": episode.task.answer,
            "reward": episode.reward,
            **self._reward_parts.columns(episode),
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
