"""One attempt at one task."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nemo_rl.batch import Sample
from nemo_rl.data.prompts import Renderer
from nemo_rl.data.task import Task
from nemo_rl.environments.interface import Environment
from nemo_rl.errors import RunError
from nemo_rl.metrics import Metrics
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.interface import Completion, Sampling


@dataclass(frozen=True)
class Episode:
    task: Task
    group: int
    prompt: tuple[int, ...]
    completion: Completion
    response: str
    reward: float
    metrics: Metrics

    @property
    def version(self) -> int:
        """Of the weights that sampled its oldest token."""
        return self.completion.versions[0]

    def sample(self, episode: int) -> Sample:
        """The very tokens that the engine saw and sampled. Only the sampled ones are trained."""
        untrained = len(self.prompt)
        return Sample(
            tokens=[*self.prompt, *self.completion.tokens],
            trained=[False] * untrained + [True] * len(self.completion.tokens),
            group=self.group,
            episode=episode,
            columns={"sampler_logprobs": [0.0] * untrained + self.completion.logprobs},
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
        response = self.renderer.text(completion.spoken(sampling))
        transition = await environment.step({"role": "assistant", "content": response})
        if not transition.done:
            raise RunError(f"{task.location}: the environment asked for a second turn, and an episode has one")
        metrics = transition.metrics | {
            "reward": transition.reward,
            "response_length": len(completion.tokens),
            "truncated": completion.stop_reason == "length",
            "engine_retries": completion.retries,
        }
        return Episode(task, group, prompt, completion, response, transition.reward, metrics)
