"""Attention over a prefix tree, where each token attends only to the earlier tokens of its own sequence."""

from functools import cached_property

import torch
from torch import Tensor

from nemo_rl.models.attention.prefix_tree import PrefixTree
from nemo_rl.models.attention.tiled import Tile, TiledAttention, cut_into_tiles
from nemo_rl.models.attention.varlen import VarlenAttention, has_flash_kernel


class TreeAttention:
    """An `Attend` for one packed row. It uses FlashAttention where it can, and tiled attention otherwise."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree = tree
        self._device = device
        self._tiles: dict[int, list[Tile]] = {}  # by window

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        is_flash = has_flash_kernel(query, key, value)
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        if is_flash:
            return self._varlen(query, key, value, scale, window)[None]
        if window not in self._tiles:
            self._tiles[window] = cut_into_tiles(self._tree, window, self._device)
        return TiledAttention.apply(query, key, value, scale, self._tiles[window])[None]

    @cached_property
    def _varlen(self) -> VarlenAttention:
        return VarlenAttention(self._tree, self._device)
