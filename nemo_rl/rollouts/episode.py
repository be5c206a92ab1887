"""One attempt at one task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nemo_rl.batch import Batch, Sample
from nemo_rl.data.prompts import Renderer
from nemo_rl.data.task import Task
from nemo_rl.environments.interface import Environment, Exchange, Score
from nemo_rl.errors import RunError
from nemo_rl.metrics import Metrics, combine, prefixed
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.interface import Completion, Sampling, StopReason


@dataclass(frozen=True)
class Episode:
    task: Task
    group: int
    prompt: tuple[int, ...]
    tokens: np.ndarray  # of the response
    logprobs: np.ndarray
    version: int  # of the weights that sampled its oldest token
    stop_reason: StopReason
    response: str
    metrics: Metrics
    reward: float = 0.0
    token_rewards: np.ndarray | None = None  # the part of the reward that single tokens have earned
    explored: int = 0  # first tokens that were drawn from another distribution on purpose
    masked: bool = False  # from the policy's loss

    @classmethod
    def of(cls, task: Task, group: int, prompt: tuple[int, ...], completion: Completion, response: str) -> "Episode":
        tokens, logprobs = np.array(completion.tokens, np.int32), np.array(completion.logprobs, np.float32)
        metrics: Metrics = {
            "response_length": len(tokens),
            "truncated": completion.stop_reason == "length",
            "engine_retries": completion.retries,
        }
        version = completion.versions[0]
        return cls(task, group, prompt, tokens, logprobs, version, completion.stop_reason, response, metrics)

    def rewarded(self, score: Score) -> "Episode":
        """With this added to what it has earned."""
        total = Score(self.reward, {}, self.token_rewards) + replace(score, metrics={})
        metrics = combine([self.metrics, score.metrics]) | {"reward": total.value}
        return replace(self, reward=total.value, token_rewards=total.token_rewards, metrics=metrics)

    def sample(self, episode: int) -> Sample:
        """The very tokens that the engine saw and sampled. Only the sampled ones are trained."""
        untrained = len(self.prompt)
        columns = {"sampler_logprobs": self.logprobs, "token_rewards": self.token_rewards}
        columns |= {"explored": np.arange(len(self.tokens)) < self.explored} if self.explored else {}
        scalars = {"reward": self.reward, "score": self.reward, "version": self.version, "masked": self.masked}
        return Sample(
            tokens=np.concatenate([self.prompt, self.tokens], dtype=np.int32),
            trained=np.arange(untrained + len(self.tokens)) >= untrained,
            group=self.group,
            episode=episode,
            columns={name: np.pad(own, (untrained, 0)) for name, own in columns.items() if own is not None},
            scalars=scalars | {name: self.metrics[name] for name in self.metrics.keys() & {"greedy_reward"}},
        )


Group = list[Episode]


def batch_of(episodes: Sequence[Episode]) -> Batch:
    return Batch.from_samples([episode.sample(index) for index, episode in enumerate(episodes)])


@dataclass(frozen=True)
class Player:
    """Turns an environment's messages into tokens, and the engine's tokens into messages."""

    generation: Generation
    renderer: Renderer
    environment: Callable[[], Environment]
    max_seq_len: int

    async def play(self, task: Task, sampling: Sampling, occasion: str, group: int, seed: int) -> Episode:
        environment = self.environment()
        prompt = self.renderer.prompt(await environment.reset(task), task.tools)
        sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, self.max_seq_len - len(prompt)))
        completion = await self.generation.generate(prompt, sampling, seed, (occasion, group))
        episode = Episode.of(task, group, prompt, completion, self.renderer.text(completion.spoken(sampling)))
        del completion  # a whole step's episodes may wait here, and its lists are large
        transition = await environment.step({"role": "assistant", "content": episode.response})
        if not transition.done:
            raise RunError(f"{task.location}: the environment asked for a second turn, and an episode has one")
        score = Score(float(transition.reward), prefixed("env", transition.metrics))
        return replace(episode.rewarded(score), explored=int(bool(sampling.opening)))

    def exchange(self, episode: Episode) -> Exchange:
        return Exchange(episode.task, episode.response, episode.tokens, self._spell)

    def _spell(self, token: int) -> str:
        return self.renderer.text([token], special_tokens=True)
