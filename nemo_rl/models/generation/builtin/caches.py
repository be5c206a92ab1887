"""What the built-in engine keeps of each sequence: its keys and values, and its recurrent layers' states."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.mixing.interface import StateName

Extent = tuple[int, int]  # (slots, tokens)

_LEAST_CACHED_TOKENS = 8192
_LEAST_CACHED_SEQUENCES = 16
_SHORT_TAIL = 128


class CacheLimits(NamedTuple):
    """How much the decoder may keep. The memory planner counts with the same numbers."""

    rows: int
    has_later_turns: bool  # whether a prompt may continue a response

    def cached_tokens(self, decoding_tokens: int) -> int:
        """Return the size of the prefix cache, given that of the caches which decoding reads."""
        return max(_LEAST_CACHED_TOKENS, decoding_tokens if self.has_later_turns else 0)

    def cached_sequences(self, *, is_recurrent: bool) -> int:
        """Return how many sequences the prefix cache holds. Each has its own recurrent states, which are large."""
        if not is_recurrent:
            return 16 * (_LEAST_CACHED_SEQUENCES + self.rows)
        return _LEAST_CACHED_SEQUENCES + (2 * self.rows if self.has_later_turns else 0)

    def longest_tail(self, prompt_length: int) -> int:
        """Return how many of a prompt's tokens a row may have for itself, after those that it shares."""
        return prompt_length // 2 if self.has_later_turns else min(_SHORT_TAIL, prompt_length // 2)


def key_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the type that cached keys have.

    Attention scores can be far too large for half precision to tell apart. Only CUDA has a product of half-precision
    factors with a result in fp32, and for bf16 only from Ampere on.
    """
    if device.type != "cuda":
        return torch.float32
    if dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float32
    return dtype


def padded(slots: int, tokens: int, graphed: bool) -> Extent:
    """Round a cache's extent up. For a CUDA graph the steps are large, so that one graph serves many decoding steps."""
    if graphed:
        return _round_up(slots, least_step=1, digits=2), _round_up(tokens, least_step=64, digits=2)
    return slots, _round_up(tokens, least_step=8, digits=4)


def allocated(tokens: int) -> int:
    """Return the length that a cache grows to. Growing copies it, so the steps are as large as for a CUDA graph."""
    return padded(1, tokens, graphed=True)[1]


def _round_up(count: int, least_step: int, digits: int) -> int:
    """Round up to `digits` significant binary digits, and to a multiple of `least_step`."""
    return count + -count % max(least_step, 1 << max(0, count.bit_length() - digits))


class KeyValueCache:
    """Each layer's keys and values as [slots, heads, tokens, size], grown on demand."""

    def __init__(self) -> None:
        self._layers: dict[int, list[Tensor]] = {}
        self._matrices: dict[int, tuple[Extent, Tensor, Tensor]] = {}  # what `matrices` last gave for each layer

    @property
    def sizes(self) -> list[torch.Size]:
        return [keys.shape for keys, _ in self._layers.values()]

    @property
    def tokens(self) -> int:
        """The number of tokens that it has room for."""
        return max((slots * tokens for slots, _, tokens, _ in self.sizes), default=0)

    def write(self, layer: int, extent: Extent, slots: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> None:
        """Store token i of [tokens, heads, size] at (slots[i], positions[i]), which lie within `extent`."""
        for store, new in zip(self.stores(layer, extent, key, value), (key, value), strict=True):
            store[slots, :, positions] = new.to(store.dtype)

    def stores(self, layer: int, extent: Extent, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return a layer's whole keys and values, with room for `extent` tokens like these."""
        if layer not in self._layers:
            dtypes = key_dtype(key.dtype, key.device), value.dtype
            self._layers[layer] = [
                new.new_zeros(0, new.shape[1], 0, new.shape[2], dtype=dtype)
                for new, dtype in zip((key, value), dtypes, strict=True)
            ]
        return self._grown(layer, extent)

    def read(self, layer: int, extent: Extent) -> list[Tensor]:
        """Return views of a layer's keys and values, after growing the cache to `extent` if it is smaller."""
        return [store[: extent[0], :, : extent[1]] for store in self._grown(layer, extent)]

    def matrices(self, layer: int, extent: Extent) -> tuple[Tensor, Tensor]:
        """Return the keys as [slots x heads, size, tokens], and the values as [slots x heads, tokens, size]."""
        if layer not in self._matrices or self._matrices[layer][0] != extent:
            keys, values = (store.view(-1, *store.shape[2:]) for store in self.read(layer, extent))
            self._matrices[layer] = extent, keys.mT, values
        return self._matrices[layer][1:]

    def _grown(self, layer: int, extent: Extent) -> list[Tensor]:
        stores = self._layers[layer]
        slots, _, tokens, _ = stores[0].shape
        if extent[0] > slots or extent[1] > tokens:
            self._matrices.pop(layer, None)
            padding = (0, 0, 0, max(0, allocated(extent[1]) - tokens), 0, 0, 0, max(0, extent[0] - slots))
            stores[:] = (F.pad(store, padding) for store in stores)
        return stores

    def move(self, sources: dict[int, int]) -> None:
        """Copy slots. `sources` maps each target slot to its source."""
        for stores in self._layers.values():
            for store in stores:
                for target, source in sources.items():
                    store[target] = store[source]


class StateCache:
    """Each row's recurrent and convolution states as [slots, ...], grown on demand. A step updates them in place."""

    def __init__(self) -> None:
        self._states: dict[StateName, Tensor] = {}

    @property
    def sizes(self) -> list[torch.Size]:
        return [store.shape for store in self._states.values()]

    def write(self, slots: int, slot: int, states: dict[StateName, Tensor]) -> None:
        """Make room for `slots` rows, and store the states of one."""
        for name, state in states.items():
            if name not in self._states:
                self._states[name] = state.new_zeros(0, *state.shape)
            self.read(name, slots)[slot] = state

    def copy_of(self, slot: int) -> dict[StateName, Tensor]:
        """Return a copy of one row's states."""
        return {name: store[slot].clone() for name, store in self._states.items()}

    def read(self, name: StateName, slots: int) -> Tensor:
        """Return a view of the first `slots` rows' states, after growing the cache if it is smaller."""
        store = self._states[name]
        if slots > len(store):
            store = self._states[name] = torch.cat([store, store.new_zeros(slots - len(store), *store.shape[1:])])
        return store[:slots]

    def move(self, sources: dict[int, int]) -> None:
        """Copy slots. `sources` maps each target slot to its source."""
        for store in self._states.values():
            for target, source in sources.items():
                store[target] = store[source]
