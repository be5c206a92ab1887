"""Playing one episode: the policy and its environment take turns."""

import asyncio
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import get_args

from nemo_rl.data.media import MARKER, markers_in, without_markers
from nemo_rl.data.prompts import rendering
from nemo_rl.data.task import Message, Task
from nemo_rl.environments.catalog import Environments
from nemo_rl.environments.clock import Clock, OutOfTime
from nemo_rl.environments.interface import Environment, Exchange
from nemo_rl.errors import NoSamples, ServiceError
from nemo_rl.metrics import Metrics, prefixed
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.rollouts.episode import Ending, Episode
from nemo_rl.rollouts.episode_builder import EpisodeBuilder, LimitReached, Stage

_CUT = "[...]"


@dataclass(frozen=True)
class EpisodeRunner:
    stage: Stage
    environments: Environments

    async def play(self, task: Task, sampling: Sampling, occasion: str, group: int, seed: int) -> Episode:
        """A failure that the policy did not cause is never scored: the episode begins anew.

        An environment or an agent gets a copy of the task, which it may change.
        """
        options, key = self.environments.options, self.environments.key
        for retries in range(options.max_episode_retries + 1):
            attempt = EpisodeBuilder(self.stage, options, sampling, seed, (occasion, group))
            try:
                await self._within_limits(attempt, deepcopy(task) if self.environments.is_eventful else task)
            except ServiceError as error:
                failure = error
                self.stage.warn_once(str(error), f"An episode has failed, and is not scored: {error}")
                await asyncio.sleep(retries)
            else:
                episode = attempt.finish(replace(task, messages=attempt.opening) if attempt.opening else task, group)
                own = _describe(episode) | {"episode_retries": retries} if self.environments.is_eventful else {}
                if options.mix:
                    own[f"env/{self.environments.choice(task)}/reward"] = episode.reward
                return replace(episode, metrics=episode.metrics | own)
        raise NoSamples(
            f"{task.location}: the episode failed {retries + 1} times ({key}.max_episode_retries): {failure}"
        ) from failure

    def exchange(self, episode: Episode) -> Exchange:
        return Exchange(episode.task, episode.message, episode.tokens, self._spell, episode.earlier)

    async def _within_limits(self, attempt: EpisodeBuilder, task: Task) -> None:
        try:
            await self._conduct(attempt, task, Clock(attempt.options.max_seconds))
        except OutOfTime:
            attempt.ending = "time"
        except LimitReached as limit:
            attempt.ending = limit.ending
        if not len(attempt):
            raise ServiceError(f"the episode reached its limit of {attempt.ending} before the policy's first turn")

    async def _conduct(self, attempt: EpisodeBuilder, task: Task, clock: Clock) -> None:
        environment = self.environments.make(task)
        try:
            await self._take_turns(attempt, task, environment, clock)
        finally:
            try:
                async with Clock(attempt.options.max_seconds).running():
                    await environment.close()
            except OutOfTime:
                self.stage.warn_once("close", "An environment's `close` took longer than max_seconds, and was cut off.")

    async def _take_turns(self, attempt: EpisodeBuilder, task: Task, environment: Environment, clock: Clock) -> None:
        dialogue, sampling = attempt.dialogue, attempt.sampling
        given = deepcopy(task.messages)
        async with clock.running():
            chat = await environment.reset(task)
        with rendering(task.location):
            prompt = dialogue.opening(chat, task.tools)
        attempt.opening = None if chat == given else deepcopy(chat)
        shown: list[Message] = []
        while True:
            reply = await attempt.sample(prompt, sampling)
            attempt.earlier = shown
            message = attempt.message
            async with clock.running():
                transition = await environment.step(deepcopy(message))
            attempt.turn_rewards.append(float(transition.reward))
            attempt.metrics |= prefixed("env", transition.metrics)
            if transition.done or attempt.ending == "length":
                return
            dialogue.remember(prompt, reply, message)
            observations = [self._fitted(each) for each in transition.observations]
            shown = [*shown, message, *observations]
            with rendering(task.location):
                prompt = dialogue.prompt([*prompt.messages, message, *observations], task.tools)
            attempt.check(prompt)

    def _fitted(self, observation: Message) -> Message:
        options, text = self.environments.options, observation["content"]
        if not self.stage.renderer.template.processor:  # the model is told that there was one
            text = without_markers(text)
        if len(MARKER.sub("", text)) > (limit := options.max_observation_chars):
            if options.long_observations == "stop":
                raise LimitReached("observation")
            front = {"left": 0, "middle": limit // 2, "right": limit}[options.long_observations]
            media, text = "".join(found[0] for found in markers_in(text)), MARKER.sub("", text)
            text = media + text[:front] + _CUT + text[len(text) - (limit - front) :]
        return observation | {"content": self.stage.renderer.template.defused(text)}

    def _spell(self, token: int) -> str:
        return self.stage.renderer.template.decode([token])


def _describe(episode: Episode) -> Metrics:
    endings = {f"ended_by/{ending}": float(episode.stop_reason == ending) for ending in get_args(Ending)}
    samples = sum(turn.begins_a_sample for turn in episode.turns)
    return {"turns": len(episode.reply_lengths), "samples": samples} | endings
