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
from nemo_rl.errors import NoSamples, ServiceError, UserError
from nemo_rl.metrics import Metrics, prefixed
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.rollouts.episode import Ending, Episode
from nemo_rl.rollouts.episode_builder import EpisodeBuilder, LimitReached, RolloutContext

_TRUNCATION_MARK = "[...]"


@dataclass(frozen=True)
class EpisodeRunner:
    """Plays episodes: the policy replies, the environment answers, and so on until one of them ends it."""

    stage: RolloutContext
    environments: Environments

    async def play(self, task: Task, sampling: Sampling, occasion: str, group: int, seed: int) -> Episode:
        """Play one episode of a task.

        A failure that the policy did not cause, such as a service that is down, is never scored. The episode starts
        again instead, up to `max_episode_retries` times.

        Args:
            task: The task. An environment or an agent gets a copy, which it may change.
            sampling: How the engine samples.
            occasion: What the episode is for, such as "step 3". With `group`, it chooses the engine replica.
            group: The index that the episodes of this prompt share.
            seed: The seed of this episode's sampling.
        """
        options = self.environments.options
        for retries in range(options.max_episode_retries + 1):
            builder = EpisodeBuilder(
                self.stage, options, sampling, seed, routing_key=(occasion, group), variables=task.variables
            )
            try:
                await self._run_within_limits(builder, deepcopy(task) if self.environments.is_interactive else task)
            except ServiceError as error:
                failure = error
                self.stage.warn_once(str(error), f"An episode has failed, and is not scored: {error}")
                await asyncio.sleep(retries)
            else:
                return self._finish(builder, task, group, retries)
        key = f"{self.environments.key}.max_episode_retries"
        raise NoSamples(f"{task.location}: the episode failed {retries + 1} times ({key}): {failure}") from failure

    def exchange(self, episode: Episode) -> Exchange:
        """Return an episode in the form that rewards take."""
        return Exchange(episode.task, episode.message, episode.tokens, self._decode_token, episode.earlier)

    def _finish(self, builder: EpisodeBuilder, task: Task, group: int, retries: int) -> Episode:
        """Return the built episode, with the metrics of its turns and its environment."""
        played_task = replace(task, messages=builder.opening) if builder.opening else task
        episode = builder.finish(played_task, group)
        metrics = dict(episode.metrics)
        if self.environments.is_interactive:
            metrics |= _turn_metrics(episode)
            metrics["episode_retries"] = retries
        if self._is_forfeited(episode, task):
            metrics["env/forfeited"] = 1.0
        if self.environments.options.mix:
            metrics[f"env/{self.environments.choice(task)}/reward"] = episode.reward
        return replace(episode, metrics=metrics)

    def _is_forfeited(self, episode: Episode, task: Task) -> bool:
        """Whether a limit has cut an OpenEnv episode short, and so spared it the cost of its remaining steps.

        One that has used all its turns has been spared nothing.
        """
        if episode.stop_reason in ("stop", "turns") or episode.metrics.get("env/ended_by_server"):
            return False
        return self.environments.options.choices[self.environments.choice(task)].name == "openenv"

    async def _run_within_limits(self, builder: EpisodeBuilder, task: Task) -> None:
        """Run the episode. If a limit ends it, record that as its ending."""
        try:
            await self._run(builder, task, Clock(builder.options.max_seconds))
        except OutOfTime:
            builder.ending = "time"
        except LimitReached as limit:
            builder.ending = limit.ending
        if not len(builder):
            raise ServiceError(f"the episode reached its limit of {builder.ending} before the policy's first turn")

    async def _run(self, builder: EpisodeBuilder, task: Task, clock: Clock) -> None:
        """Run the episode in a new environment, and close that environment however the episode ends."""
        environment = self.environments.make(task)
        try:
            await self._take_turns(builder, task, environment, clock)
        finally:
            try:
                async with Clock(builder.options.max_seconds).running():
                    await environment.close()
            except OutOfTime:
                self.stage.warn_once("close", "An environment's `close` took longer than max_seconds, and was cut off.")

    async def _take_turns(self, builder: EpisodeBuilder, task: Task, environment: Environment, clock: Clock) -> None:
        dialogue = builder.dialogue
        task_messages = deepcopy(task.messages)  # `reset` may change the task
        async with clock.running():
            chat = await environment.reset(task)
        with rendering(task.location):
            prompt = dialogue.opening(chat, task.tools)
        if chat != task_messages:
            builder.opening = deepcopy(chat)

        history: list[Message] = []  # the messages after the prompt
        while True:
            reply = await builder.sample(prompt, builder.sampling)
            builder.earlier = history
            message = builder.message
            async with clock.running():
                transition = await environment.step(deepcopy(message))
            builder.turn_rewards.append(float(transition.reward))
            builder.metrics |= prefixed("env", transition.metrics)
            if transition.done or builder.ending == "length":
                return
            dialogue.remember(prompt, reply, message)
            observations = [self._prepare_observation(each) for each in transition.observations]
            history = [*history, message, *observations]
            with rendering(task.location):
                prompt = dialogue.prompt([*prompt.messages, message, *observations], task.tools)
            builder.check_tokens(prompt)

    def _prepare_observation(self, observation: Message) -> Message:
        """Return an observation as the policy will see it: within its limit of length, with no special tokens."""
        template = self.stage.renderer.template
        text = observation["content"]
        if template.why_no_images and markers_in(text):
            raise UserError(f"a tool or an environment gave an image or a video, and {template.why_no_images}")
        if not template.processor:  # a text model is only told that there was an image or a video
            text = without_markers(text)
        if len(MARKER.sub("", text)) > self.environments.options.max_observation_chars:
            text = self._truncate_observation(text)
        return observation | {"content": template.escape_special_tokens(text)}

    def _truncate_observation(self, text: str) -> str:
        """Cut an observation as `long_observations` says. Its images and videos are kept, and come first."""
        options = self.environments.options
        if options.long_observations == "stop":
            raise LimitReached("observation")
        limit = options.max_observation_chars
        head = {"left": 0, "middle": limit // 2, "right": limit}[options.long_observations]
        tail = limit - head
        media = "".join(marker[0] for marker in markers_in(text))
        text = MARKER.sub("", text)
        return media + text[:head] + _TRUNCATION_MARK + text[len(text) - tail :]

    def _decode_token(self, token: int) -> str:
        return self.stage.renderer.template.decode([token])


def _turn_metrics(episode: Episode) -> Metrics:
    """Return the episode's numbers of replies and of training samples, and how it ended."""
    endings = {f"ended_by/{ending}": float(episode.stop_reason == ending) for ending in get_args(Ending)}
    samples = sum(turn.begins_a_sample for turn in episode.turns)
    return {"turns": len(episode.reply_lengths), "samples": samples} | endings
