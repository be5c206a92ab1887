"""Context parallelism: token mixing over a packed row that is split among ranks.

Tokens go to the ranks round-robin, which balances both the causal attention work and the trained tokens.
"""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.mixing.interface import AttentionRule, Past, Recurrence
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.models.mixing.tree import TreeMixer
from nemo_rl.models.policy.collectives import all_to_all
from nemo_rl.models.policy.ring_attention import Ring


class ContextParallelMixer:
    """A `TokenMixer` for one rank's tokens of a packed row.

    As in Ulysses, an all-to-all turns this rank's tokens of all heads into all tokens of some heads. That serves a
    recurrence's heads and a convolution's channels as it does attention. With `ring`, attention is ring attention,
    which knows no earlier pass.
    """

    def __init__(
        self, tree: PrefixTree, device: torch.device, past: Past, group: dist.ProcessGroup, *, ring: bool
    ) -> None:
        self._whole = TreeMixer(tree, device, past)
        self._ring = Ring(tree, device, group) if ring else None
        self._group = group

    @property
    def positions(self) -> Tensor:
        return self._whole.positions[self._group.rank() :: self._group.size()]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        if self._ring:
            return self._ring.attend(query, key, value, rule)
        query, key, value = map(self._own_heads, (query, key, value))
        if rule.sinks is not None:
            rule = rule._replace(sinks=self._own_rows(rule.sinks))
        return self._own_tokens(self._whole.attend(layer, query, key, value, rule))

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        channels = len(weight)
        padding = -channels % self._group.size()
        inputs = self._own_heads(F.pad(inputs, (0, padding)))
        weight = self._own_rows(F.pad(weight, (0, 0, 0, padding)))
        if bias is not None:
            bias = self._own_rows(F.pad(bias, (0, padding)))
        return self._own_tokens(self._whole.convolve(layer, inputs, weight, bias))[:, :channels]

    def scan(self, layer: int, recurrence: Recurrence) -> Tensor:
        query, key, value, log_decay, strength = map(self._own_heads, recurrence.tensors)
        own = Recurrence(query, key, value, log_decay, strength, recurrence.delta_rule)
        return self._own_tokens(self._whole.scan(layer, own))

    def _own_heads(self, tensor: Tensor) -> Tensor:
        """Turn [this rank's tokens, all heads, ...] into [all tokens, this rank's heads, ...]."""
        ranks = self._group.size()
        copies = ranks // math.gcd(ranks, tensor.shape[1])
        if copies > 1:  # key heads need not divide among the ranks, so repeat them
            tensor = tensor.repeat_interleave(copies, 1)
        by_source = all_to_all(tensor.unflatten(1, (ranks, -1)).transpose(0, 1), self._group)
        return by_source.transpose(0, 1).flatten(0, 1)

    def _own_tokens(self, tensor: Tensor) -> Tensor:
        """Turn [all tokens, this rank's heads, ...] into [this rank's tokens, all heads, ...]."""
        by_source = all_to_all(tensor.unflatten(0, (-1, self._group.size())).transpose(0, 1), self._group)
        return by_source.transpose(0, 1).flatten(1, 2)

    def _own_rows(self, parameter: Tensor) -> Tensor:
        """Return the rows of a parameter that belong to this rank's heads."""
        return parameter.chunk(self._group.size())[self._group.rank()]
