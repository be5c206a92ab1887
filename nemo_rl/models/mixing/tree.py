"""Token mixing over a prefix tree, where each token is affected only by the earlier tokens of its own sequence."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.models.mixing.convolution import TreeConvolution
from nemo_rl.models.mixing.fused_scan import FusedScan, has_fused_scan
from nemo_rl.models.mixing.interface import AttentionRule, Past, Recurrence, StateName
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.models.mixing.scan import ChunkedScan
from nemo_rl.models.mixing.tiled import cut_into_tiles, tiled_attention
from nemo_rl.models.mixing.varlen import VarlenAttention, has_flash_kernel
from nemo_rl.upload import upload

T = TypeVar("T")


class TreeMixer:
    """A `TokenMixer` for one packed row. It uses fused kernels where it can, and plain matrix products otherwise.

    `past` supplies what has been computed of the tree's known tokens.
    """

    def __init__(self, tree: PrefixTree, device: torch.device, past: Past | None = None) -> None:
        self._tree = tree
        self._device = device
        self._past = past
        self._keeper = past if past and past.keeps else None
        self._has_images = bool((tree.tokens < 0).any())
        self._plans: dict[Hashable, Any] = {}

    @cached_property
    def positions(self) -> Tensor:
        return upload(self._tree.positions, self._device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        looks_ahead = rule.visibility.whole_images and self._has_images
        is_flash = has_flash_kernel(query, key, value) and not rule.cap and not looks_ahead
        own_key = key
        own_value = value
        if self._past:
            key = self._past.with_known_tokens((layer, "keys"), own_key)
            value = self._past.with_known_tokens((layer, "values"), own_value)
        if is_flash:
            output = self._plan(VarlenAttention, rule.visibility.chunk)(query, key, value, rule)
        else:
            output = tiled_attention(query, key, value, rule, self._plan(cut_into_tiles, rule.visibility))
        if self._keeper:
            output = self._keeper.keep((layer, "keys"), own_key, output)
            output = self._keeper.keep((layer, "values"), own_value, output)
        return output

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        name: StateName = layer, "convolution"
        earlier = self._past.initial_states(name) if self._past else None
        convolution = self._plan(TreeConvolution, weight.shape[1])
        output = convolution(inputs, earlier, weight, bias)
        if self._keeper:
            return self._keeper.keep(name, convolution.last_inputs(inputs, earlier), output)
        return output

    def scan(self, layer: int, recurrence: Recurrence) -> Tensor:
        name: StateName = layer, "recurrence"
        earlier = self._past.initial_states(name) if self._past else None
        scanner = self._scanner(recurrence)
        delta_rule = recurrence.delta_rule
        needs_states = self._keeper is not None

        def run(earlier: Tensor | None, *tensors: Tensor) -> tuple[Tensor, Tensor | None]:
            query, key, value, log_decay, strength = tensors
            output, states = scanner(Recurrence(query, key, value, log_decay, strength, delta_rule), earlier)
            return output, scanner.levels.of_sequences(states) if needs_states else None

        if isinstance(scanner, FusedScan) or not torch.is_grad_enabled():
            output, states = run(earlier, *recurrence.tensors)
        else:
            # Its intermediate results would take more memory than the rest of the layer, so they are computed again.
            output, states = checkpoint(
                run, earlier, *recurrence.tensors, use_reentrant=False, preserve_rng_state=False
            )
        if self._keeper and states is not None:
            return self._keeper.keep(name, states, output)
        return output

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
