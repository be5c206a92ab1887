"""One attempt at one task."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from nemo_rl.batch import Sample
from nemo_rl.data.prompts import Renderer
from nemo_rl.data.task import Task
from nemo_rl.environments.interface import Environment
from nemo_rl.errors import RunError
from nemo_rl.metrics import Metrics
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

    def rewarded(self, reward: float, metrics: Metrics) -> "Episode":
        return replace(self, reward=reward, metrics=metrics | self.metrics | {"reward": reward})

    def sample(self, episode: int) -> Sample:
        """The very tokens that the engine saw and sampled. Only the sampled ones are trained."""
        untrained = len(self.prompt)
        return Sample(
            tokens=np.concatenate([self.prompt, self.tokens], dtype=np.int32),
            trained=np.arange(untrained + len(self.tokens)) >= untrained,
            group=self.group,
            episode=episode,
            columns={"sampler_logprobs": np.pad(self.logprobs, (untrained, 0))},
            scalars={"reward": self.reward, "version": self.version},
        )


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
        return episode.rewarded(transition.reward, transition.metrics)
