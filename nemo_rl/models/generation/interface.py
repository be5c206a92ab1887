"""The `Engine` protocol, and the values that pass between rollouts and engines. They hold tokens, never text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from nemo_rl.config.generation import GenerationConfig
from nemo_rl.data.media import Media
from nemo_rl.errors import RunError
from nemo_rl.models.adapted_layers import expert_layers
from nemo_rl.models.four_bit.layers import Formats
from nemo_rl.models.generation.trace import Trace
from nemo_rl.models.huggingface import skeleton
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weights import adapter_ranks, four_bit_formats
from nemo_rl.user_code import Custom

StopReason = Literal["stop", "length"]


class EngineLost(RunError):
    """The engines have failed, and cannot sample until the next weight sync replaces them."""


@dataclass(frozen=True)
class Sampling:
    """The sampling settings of a request. Nothing is taken from the model's own generation config.

    They apply in this order: penalties, `min_new_tokens`, temperature, `min_p`, `top_k`, `top_p`.
    """

    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None
    stop_tokens: frozenset[int] = frozenset()
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the tokens of the prompt and the response
    presence_penalty: float = 0.0  # on the tokens of the response
    frequency_penalty: float = 0.0  # on the tokens of the response
    min_new_tokens: int = 0  # no stop token is sampled before this length
    stop_strings: tuple[str, ...] = ()  # `Generation` looks for these, so engines need no tokenizer
    # The temperature and top-k for the first token, which is then sampled by a request of its own.
    first_token: tuple[float, int] | None = None
    traced: bool = False  # whether the response is for training, and so needs its `Trace`
    asks_for_routes: bool = False  # whether to report routes even if the run does not replay them, where that is free
    streamed: bool = False  # whether someone waits for each token, so that none may be held back

    @property
    def cuts_off(self) -> bool:
        """Whether tokens are drawn from only a part of the vocabulary."""
        return bool(self.temperature) and (self.top_p < 1 or bool(self.top_k) or self.min_p > 0)


@dataclass(frozen=True)
class Request:
    """A request for one response, or for the rest of one.

    Ids are never reused. An engine computes equal prompts once. `tokens` travel to the engine's worker as an array, and
    the engine gets them as a tuple.
    """

    id: int
    tokens: Sequence[int]
    sampling: Sampling
    seed: int
    media: Mapping[int, Media] = field(default_factory=dict)  # what its negative token ids stand for


class Progress(NamedTuple):
    """The new tokens of a request. A request finishes only with a stop token or at `max_new_tokens`."""

    tokens: list[int]
    # Under the distribution that was really sampled from. For greedy sampling, under that at temperature 1, except that
    # vLLM reports 0 with `EngineSpec.reports_kept`.
    logprobs: list[float]
    finished: bool
    # With `EngineSpec.reports_kept`, a traced request that cuts off: for each token, the tokens it was drawn from.
    kept: Sequence[np.ndarray] = ()
    # With `EngineSpec.reports_routes`, a traced request: the experts of each token that has been fed to the model since
    # the last progress, the prompt's first, as [tokens, layers with experts, experts per token].
    routes: np.ndarray | None = None

    def followed_by(self, later: "Progress") -> "Progress":
        """Append later progress of the same request."""
        routes = [each for each in (self.routes, later.routes) if each is not None]
        return Progress(
            tokens=self.tokens + later.tokens,
            logprobs=self.logprobs + later.logprobs,
            finished=later.finished,
            kept=(*self.kept, *later.kept),
            routes=np.concatenate(routes) if routes else None,
        )


@dataclass(frozen=True)
class Completion:
    """A finished response. Its sequences are `array`s, since a step may have a hundred million tokens."""

    tokens: Sequence[int]  # including the stop token
    logprobs: Sequence[float]
    stop_reason: StopReason
    versions: Sequence[int]  # the version of the weights that sampled each token
    retries: int = 0  # how often an engine error restarted it
    trace: Trace = field(default_factory=Trace)

    def without_stop_token(self, sampling: Sampling) -> Sequence[int]:
        """Return the tokens without a final stop token. A stop string is kept."""
        return self.tokens[:-1] if self.tokens[-1] in sampling.stop_tokens else self.tokens


@dataclass(frozen=True)
class EngineSpec:
    """Everything that a worker needs to build an engine."""

    backend: Literal["builtin", "vllm", "sglang"]
    recipe: Recipe  # the policy's
    precision: str
    max_seq_len: int
    options: GenerationConfig
    custom: Custom | None = None  # the user's engine class, which is placed like the built-in engine
    reports_routes: bool = False  # whether the trainer replays the choices of experts
    reports_kept: bool = False  # whether it replays `top_p`, `top_k` and `min_p`
    has_later_turns: bool = True  # whether a prompt may continue a response, which is then worth caching
    compiled: bool = False  # whether the built-in engine's fused layers are compiled

    def __post_init__(self) -> None:
        # Fill in the options that the memory planner left null, so that an engine never sees a null.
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

    @cached_property
    def adapted_experts(self) -> frozenset[str]:
        """Those of the adapted layers that are projections of stacked experts."""
        if not self.adapter_ranks:
            return frozenset()
        return frozenset(expert_layers(skeleton(self.recipe.config()))).intersection(self.adapter_ranks)

    @cached_property
    def four_bit_formats(self) -> Formats:
        """The format of each layer that the trainer holds in 4 bits. This opens the model's files."""
        return four_bit_formats(self.recipe)

    @property
    def has_a_fixed_base(self) -> bool:
        """Whether training changes nothing but the adapter's factors."""
        return bool(self.recipe.lora.rank) and not (self.recipe.new_tokens or self.recipe.unlearned_tokens)

    @property
    def memory_advice(self) -> str:
        """What to tell the user when the engines run out of memory."""
        utilization = ""
        if self.backend != "builtin":
            utilization = f"change generation.{self.backend}_cfg.gpu_memory_utilization, "
        return (
            f"Lower generation.max_num_seqs, {utilization}set policy.offload.parameters=true, "
            "or give the engines devices of their own in generation.cluster."
        )


ENGINE_INPUTS = ("spec", "slot")


class Engine(Protocol):
    """A sampling engine, as one rank of one replica runs it.

    It starts asleep and without weights. A weight sync (`begin_load`, several `load`s, `finish_load`) wakes it.

    A replica's ranks form a process group and get the same calls, and only rank 0's results are read. Every request has
    finished or been aborted before `begin_load` and `sleep`.

    To have its weights checked when its log-probs are not the trainer's, an engine may also have `weights()`, which
    returns its full tensors by their names in transformers, or else `weight_checksums()`, by names of its own.
    """

    def add(self, request: Request) -> None:
        """Queue a request."""

    def abort(self, ids: set[int]) -> dict[int, Progress] | None:
        """Drop these requests, some of which may have ended already. Return any tokens that `step` has held back."""

    def step(self) -> dict[int, Progress]:
        """Do a little work, or wait briefly for it, and return the new tokens since the last step, by request id."""

    def begin_load(self) -> None:
        """Prepare to receive new weights."""

    def load(self, weights: dict[str, Tensor]) -> None:
        """Take some full tensors, by their names in transformers. They are on this rank's device, and may be kept."""

    def finish_load(self, version: int) -> None:
        """Drop everything that was computed with the old weights. Raise if the engine cannot confirm `version`."""

    def sleep(self) -> None:
        """Free the memory of the weights and the cache."""


class Factors(NamedTuple):
    """The LoRA factors of one layer, which add `b @ a` to its weight. Those of stacked experts are stacked too."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], already multiplied by LoRA's scaling


class LoraEngine(Engine, Protocol):
    """An engine that can apply a LoRA adapter itself. Any other engine gets weights with the adapter merged in.

    If `spec.has_a_fixed_base`, `load` is called only in the first sync and in a check of the weights, and `sleep` must
    keep those weights.

    It is given the factors of stacked experts only if it has `adapts_experts = True`. Otherwise those are merged into
    the experts' weights, and `load` is called in every sync.

    With `holds_4bit = True`, it is given the codes and scales of the layers in `spec.four_bit_formats`. Any other
    engine gets their dequantised weights.
    """

    applies_adapter: bool  # whether it can apply this run's adapter

    def load_adapter(self, adapter: dict[str, Factors]) -> None:
        """Replace the adapter, which is given by layer. This comes after the last `load`, before `finish_load`."""
