"""What the built-in engine keeps of each sequence: its keys and values, and its recurrent layers' states."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Extent = tuple[int, int]  # (slots, tokens)
StateName = tuple[int, Literal["convolution", "recurrence"]]  # with the index of its layer


def padded(slots: int, tokens: int, graphed: bool) -> Extent:
    """Round a cache's extent up. For a CUDA graph the steps are large, so that one graph serves many decoding steps."""
    if graphed:
        return _round_up(slots, least_step=1, digits=2), _round_up(tokens, least_step=64, digits=2)
    return slots, _round_up(tokens, least_step=8, digits=4)


def _round_up(count: int, least_step: int, digits: int) -> int:
    """Round up to `digits` significant binary digits, and to a multiple of `least_step`."""
    return count + -count % max(least_step, 1 << max(0, count.bit_length() - digits))


class KeyValueCache:
    """Each layer's keys and values as [slots, heads, tokens, size], grown on demand.

    Keys are kept in fp32: attention scores can be far too large for half precision to tell apart.
    """

    def __init__(self) -> None:
        self._layers: dict[int, list[Tensor]] = {}

    @property
    def sizes(self) -> list[torch.Size]:
        return [keys.shape for keys, _ in self._layers.values()]

    def write(self, layer: int, extent: Extent, slots: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> None:
        """Store token i of [1, heads, tokens, size] at (slots[i], positions[i]), which lie within `extent`."""
        key = key.float()
        if layer not in self._layers:
            self._layers[layer] = [new.new_zeros(0, new.shape[1], 0, new.shape[3]) for new in (key, value)]
        for store, new in zip(self.read(layer, extent), (key, value), strict=True):
            store[slots, :, positions] = new[0].transpose(0, 1)

    def read(self, layer: int, extent: Extent) -> list[Tensor]:
        """Return views of a layer's keys and values, after growing the cache to `extent` if it is smaller."""
        stores = self._layers[layer]
        more_slots = extent[0] - stores[0].shape[0]
        more_tokens = extent[1] - stores[0].shape[2]
        if more_slots > 0 or more_tokens > 0:
            stores[:] = (F.pad(store, (0, 0, 0, max(0, more_tokens), 0, 0, 0, max(0, more_slots))) for store in stores)
        return [store[: extent[0], :, : extent[1]] for store in stores]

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

    def write(self, slots: int, first_slot: int, rows: list[dict[StateName, Tensor]]) -> None:
        """Make room for `slots` rows, and store the states of these from `first_slot` on."""
        for name, state in rows[0].items():
            if name not in self._states:
                self._states[name] = state.new_zeros(0, *state.shape)
            torch.stack([row[name] for row in rows], out=self.read(name, slots)[first_slot : first_slot + len(rows)])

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
