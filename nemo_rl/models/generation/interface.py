"""The contracts between a rollout, the generation client and an engine. Tokens go in and tokens come out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from nemo_rl.config.generation import GenerationConfig
from nemo_rl.data.media import Media
from nemo_rl.errors import RunError
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weights import adapter_ranks
from nemo_rl.user_code import Custom

StopReason = Literal["stop", "length"]


class EngineLost(RunError):
    """The engines sample nothing more until they are replaced, which the next weight sync does."""


@dataclass(frozen=True)
class Sampling:
    """All that decides a token. Nothing comes from the model's own generation config.

    The order is penalties, `min_new_tokens`, temperature, `min_p`, `top_k` and `top_p`.
    """

    max_new_tokens: int
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int | None = None
    stop_tokens: frozenset[int] = frozenset()
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the tokens of the prompt and the response
    presence_penalty: float = 0.0  # this and the next on those of the response
    frequency_penalty: float = 0.0
    min_new_tokens: int = 0  # before which the stop tokens cannot be drawn
    stop_strings: tuple[str, ...] = ()  # `Generation` looks for these, so engines need no tokenizer
    opening: tuple[float, int] | None = None  # the first token's temperature and top-k; it is a request of its own


@dataclass(frozen=True)
class Request:
    """One sample, or the rest of one. An engine computes equal prompts once, and never sees an id twice."""

    id: int
    tokens: tuple[int, ...]
    sampling: Sampling
    seed: int
    media: Mapping[int, Media] = field(default_factory=dict)  # the payloads of its negative tokens


class Progress(NamedTuple):
    """The tokens that a request has gained. It ends with a stop token or at `max_new_tokens`, and in no other way."""

    tokens: list[int]
    logprobs: list[float]  # under the distribution really sampled; at temperature 0, under that at temperature 1
    finished: bool

    def followed_by(self, later: "Progress") -> "Progress":
        return Progress(self.tokens + later.tokens, self.logprobs + later.logprobs, later.finished)


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # with the stop token
    logprobs: list[float]
    stop_reason: StopReason
    versions: list[int]  # of the weights that sampled each token
    retries: int = 0  # after errors of the engine

    def spoken(self, sampling: Sampling) -> list[int]:
        """Without the stop token. A stop string stays."""
        return self.tokens[:-1] if self.tokens[-1] in sampling.stop_tokens else self.tokens


@dataclass(frozen=True)
class EngineSpec:
    backend: Literal["builtin", "vllm", "sglang"]
    recipe: Recipe  # the policy's
    precision: str
    max_seq_len: int
    options: GenerationConfig
    custom: Custom | None = None  # it is placed as the built-in engine is

    def __post_init__(self) -> None:
        # An engine never sees a null that the memory planner has not filled.
        object.__setattr__(self, "options", self.options.with_usual_values())

    @property
    def workers_per_replica(self) -> int:
        if self.backend == "builtin" or self.options.urls:
            return 1
        return (self.options.vllm_cfg if self.backend == "vllm" else self.options.sglang_cfg).workers_per_replica

    @cached_property
    def adapter_ranks(self) -> dict[str, int]:
        """The rank of the policy's adapter on each layer that has one."""
        return adapter_ranks(self.recipe)

    @property
    def has_a_fixed_base(self) -> bool:
        """Whether training changes nothing but the adapter's factors."""
        return bool(self.recipe.lora.rank) and not (self.recipe.new_tokens or self.recipe.unlearned_tokens)

    @property
    def memory_advice(self) -> str:
        share = "" if self.backend == "builtin" else f"change generation.{self.backend}_cfg.gpu_memory_utilization, "
        return (
            f"Lower generation.max_num_seqs, {share}set policy.offload.parameters=true, "
            "or give the engines devices of their own in generation.cluster."
        )


ENGINE_INPUTS = ("spec", "slot")


class Engine(Protocol):
    """One rank of one replica. It starts asleep and without weights, and loading them wakes it.

    A replica's ranks form a process group and get the same calls, and only rank 0's steps are read. Every request
    has ended or been aborted before `begin_load` and `sleep`.
    """

    def add(self, request: Request) -> None: ...

    def abort(self, ids: set[int]) -> dict[int, Progress] | None:
        """Drop these requests, some of which may have ended already. Return any tokens that `step` has held back."""

    def step(self) -> dict[int, Progress]:
        """Do a little work, or wait a moment for it, and return what is new since the step before."""

    def begin_load(self) -> None: ...

    def load(self, weights: dict[str, Tensor]) -> None:
        """Take some whole tensors on this rank's device, by their names in transformers. They are its to keep."""

    def finish_load(self, version: int) -> None:
        """Forget everything that was computed with the weights before. Raise unless the engine confirms `version`."""

    def sleep(self) -> None:
        """Give up the weights and the cache."""


class Factors(NamedTuple):
    """An adapter on one layer. It adds `b @ a` to the layer's matrix."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], with LoRA's scaling in it


class LoraEngine(Engine, Protocol):
    """An engine that can apply an adapter itself. Any other gets weights with the adapter merged in.

    If `spec.has_a_fixed_base`, `load` is called in the first sync alone, and `sleep` must keep those weights.
    """

    applies_adapter: bool  # this run's

    def load_adapter(self, adapter: dict[str, Factors]) -> None:
        """Replace the adapter, which is given by layer. This comes after the last `load`, before `finish_load`."""
