"""The contracts between a rollout, the generation client and an engine. Tokens go in and tokens come out."""

from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

from nemo_rl.config.generation import GenerationConfig
from nemo_rl.models.recipe import Recipe


@dataclass(frozen=True)
class Sampling:
    """All that decides a token. Nothing comes from the model's own generation config."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int | None = None
    stop_tokens: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Request:
    """One sample. An engine computes equal prompts once."""

    id: int
    tokens: tuple[int, ...]
    sampling: Sampling
    seed: int


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # with the stop token
    logprobs: list[float]  # under the distribution really sampled; at temperature 0, under the model's own
    stop_reason: Literal["stop", "length"]
    version: int = 0  # of the weights
    retries: int = 0  # after errors of the engine


@dataclass(frozen=True)
class EngineSpec:
    backend: Literal["builtin", "vllm"]
    recipe: Recipe  # of the model's shape; the weights come from the policy
    precision: str
    max_seq_len: int
    options: GenerationConfig


class Engine(Protocol):
    """One replica. It starts asleep and without weights, and loading them wakes it."""

    def add(self, request: Request) -> None: ...

    def abort(self, ids: set[int]) -> None: ...

    def step(self) -> dict[int, Completion]:
        """Do a little work, and return the requests that it finished."""

    def begin_load(self) -> None: ...

    def load(self, weights: dict[str, Tensor]) -> None:
        """Take some tensors, by their names in transformers."""

    def finish_load(self) -> None:
        """Forget everything that was computed with the weights before."""

    def sleep(self) -> None:
        """Give up the weights and the cache."""
