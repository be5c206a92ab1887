"""The three ways in which a model's tokens affect each other, and the protocol for computing them."""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

# What a layer knows of earlier tokens, with the index of that layer.
StateName = tuple[int, Literal["keys", "values", "convolution", "recurrence"]]


class Visibility(NamedTuple):
    """Which tokens of its own sequence a token attends to. By default, those are itself and all earlier ones."""

    window: int = 0  # if set, only the last so many tokens
    chunk: int = 0  # if set, only the tokens since the last multiple of this position, as in Llama 4
    whole_images: bool = False  # whether a patch also sees the later patches of its image, as in Gemma 3

    def first_position(self, positions: Tensor) -> Tensor:
        """Return the earliest position that a token at each of these positions sees."""
        if self.chunk:
            return positions - positions % self.chunk
        if self.window:
            return (positions - self.window + 1).clamp(min=0)
        return torch.zeros_like(positions)


class AttentionRule(NamedTuple):
    """How a layer turns its queries and keys into attention weights."""

    scale: float
    visibility: Visibility = Visibility()
    cap: float | None = None  # if set, a score becomes `cap * tanh(score / cap)`, as in Gemma 2
    sinks: Tensor | None = None  # for each head, an extra score in the softmax that has no value, as in gpt-oss

    def capped(self, scores: Tensor) -> Tensor:
        """Apply the cap to scaled scores, in place."""
        if self.cap:
            scores.div_(self.cap).tanh_().mul_(self.cap)
        return scores

    def cap_derivative(self, capped_scores: Tensor) -> Tensor | None:
        """Return the derivative of `capped` where it gave these scores, or None if there is no cap."""
        if not self.cap:
            return None
        return (1 - (capped_scores / self.cap).square()).clamp_(min=0)  # a masked score is -inf


class Recurrence(NamedTuple):
    """The inputs of a gated linear recurrence, which covers Gated DeltaNet and Mamba 2.

    Each head has a state of [key size, value size], which starts as 0. At each token:

        state = exp(log_decay) * state
        update = strength * (value - key @ state)    with the delta rule
        update = strength * value                    without it
        state = state + outer(key, update)
        output = query @ state

    Consecutive heads share one query and key when there are fewer key heads than heads.
    """

    query: Tensor  # [tokens, key heads, key size]
    key: Tensor  # [tokens, key heads, key size]
    value: Tensor  # [tokens, heads, value size]
    log_decay: Tensor  # [tokens, heads]
    strength: Tensor  # [tokens, heads]
    delta_rule: bool

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.query, self.key, self.value, self.log_decay, self.strength


class TokenMixer(Protocol):
    """Mixes the tokens of one row, and knows which of them belong to the same sequence.

    `layer` is the index of the decoder layer, by which an engine keeps its caches.
    """

    @property
    def positions(self) -> Tensor:
        """Each token's index in its own sequence."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """Attend. The states and the output are [tokens, heads, size]."""

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply a causal depthwise convolution, with a weight of [channels, width], to inputs of [tokens, channels]."""

    def scan(self, layer: int, recurrence: Recurrence) -> Tensor:
        """Run a recurrence, and return its outputs in the shape and dtype of its values."""


class Past(Protocol):
    """What an earlier pass has computed of a row's sequences, which is their known tokens in a `PrefixTree`.

    It may also keep what this pass computes. Keys and values are [tokens, heads, size]. The states of a convolution or
    a recurrence have an entry for each of the tree's sequences.
    """

    keeps: bool  # whether `keep` is called

    def with_known_tokens(self, name: StateName, own: Tensor) -> Tensor:
        """Return the keys or values of the whole tree, given those of the row."""

    def initial_states(self, name: StateName) -> Tensor | None:
        """Return the states after the known tokens, or None if no sequence has any."""

    def keep(self, name: StateName, states: Tensor, output: Tensor) -> Tensor:
        """Keep the row's keys or values, or the states after its sequences. Return the layer's `output`."""
