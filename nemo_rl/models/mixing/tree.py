"""Token mixing over a prefix tree, where each token is affected only by the earlier tokens of its own sequence."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.models.mixing.convolution import TreeConvolution
from nemo_rl.models.mixing.fused_scan import FusedScan, has_fused_scan
from nemo_rl.models.mixing.interface import AttentionRule, Recurrence
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.models.mixing.scan import ChunkedScan
from nemo_rl.models.mixing.tiled import cut_into_tiles, tiled_attention
from nemo_rl.models.mixing.varlen import VarlenAttention, has_flash_kernel

T = TypeVar("T")


class TreeMixer:
    """A `TokenMixer` for one packed row. It uses fused kernels where it can, and plain matrix products otherwise."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree = tree
        self._device = device
        self._has_images = bool((tree.tokens < 0).any())
        self._plans: dict[Hashable, Any] = {}

    @cached_property
    def positions(self) -> Tensor:
        return self._tree.positions.to(self._device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        looks_ahead = rule.visibility.whole_images and self._has_images
        is_flash = has_flash_kernel(query, key, value) and not rule.cap and not looks_ahead
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        if is_flash:
            return self._plan(VarlenAttention, rule.visibility.chunk)(query, key, value, rule)[None]
        return tiled_attention(query, key, value, rule, self._plan(cut_into_tiles, rule.visibility))[None]

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._convolution(weight)(inputs, weight, bias)

    def scan(self, layer: int, recurrence: Recurrence) -> Tensor:
        scanner = self._scanner(recurrence)
        if isinstance(scanner, FusedScan) or not torch.is_grad_enabled():
            return scanner(recurrence)[0]

        def outputs(*tensors: Tensor) -> Tensor:
            query, key, value, log_decay, strength = tensors
            return scanner(Recurrence(query, key, value, log_decay, strength, delta_rule))[0]

        # Its intermediate results would take more memory than all the rest of the layer, so they are computed again.
        delta_rule = recurrence.delta_rule
        return checkpoint(outputs, *recurrence.tensors, use_reentrant=False, preserve_rng_state=False)

    def _convolution(self, weight: Tensor) -> TreeConvolution:
        return self._plan(TreeConvolution, weight.shape[1])

    def _scanner(self, recurrence: Recurrence) -> FusedScan | ChunkedScan:
        if has_fused_scan(recurrence):
            return self._plan(FusedScan)
        return self._plan(ChunkedScan)

    def _plan(self, build: Callable[..., T], *settings: Hashable) -> T:
        """Return `build(tree, *settings, device)`, which is made once and serves every layer."""
        key = (build, *settings)
        if key not in self._plans:
            self._plans[key] = build(self._tree, *settings, self._device)
        return self._plans[key]
