"""The built-in engine's key-value caches, one for prompts and one for responses, and attention over both."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Extent = tuple[int, int]  # (slots, tokens)


def padded(slots: int, tokens: int, graphed: bool) -> Extent:
    """Round a cache's extent up. For a CUDA graph the steps are large, so that one graph serves many decoding steps."""
    if graphed:
        return _round_up(slots, least_step=1, digits=2), _round_up(tokens, least_step=64, digits=2)
    return slots, _round_up(tokens, least_step=8, digits=4)


def _round_up(count: int, least_step: int, digits: int) -> int:
    """Round up to `digits` significant binary digits, and to a multiple of `least_step`."""
    return count + -count % max(least_step, 1 << max(0, count.bit_length() - digits))


class Cache:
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


class StepShape(NamedTuple):
    """The numbers that determine the sizes of all tensors in a decoding step."""

    prompts: Extent
    responses: Extent
    lanes: int  # the most rows that share one prompt


class StepAttention:
    """Attention for one decoding step, with one new token for each row.

    Row i's response is in slot i of the response cache, and its prompt is in slot `slots[i]` of the prompt cache.
    `lanes[i]` numbers it among the rows that share this prompt, so that one matrix product serves all of them.

    No tensor's value is read on the host, so a CUDA graph can capture the step.
    """

    def __init__(
        self,
        prompts: Cache,
        responses: Cache,
        shape: StepShape,
        slots: Tensor,
        lanes: Tensor,
        prompt_lengths: Tensor,
        lengths: Tensor,
    ) -> None:
        self._prompts = prompts
        self._responses = responses
        self._shape = shape
        self._slots = slots
        self._lanes = lanes
        self._lengths = lengths
        self._rows = torch.arange(len(lengths), device=lengths.device)
        # How many tokens ago each cached key was written, or -1 where there is none.
        before_end = prompt_lengths[:, None] - torch.arange(shape.prompts[1], device=lengths.device)
        prompt_ages = torch.where(before_end > 0, before_end + lengths[:, None], -1)
        response_ages = lengths[:, None] - torch.arange(shape.responses[1], device=lengths.device)
        self._ages = torch.cat([prompt_ages, response_ages], dim=1)[:, None, None]
        self._biases: dict[int, Tensor] = {}
        self._grids: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        self._responses.write(layer, self._shape.responses, self._rows, self._lengths, key, value)
        prompt_keys, prompt_values = self._prompts.read(layer, self._shape.prompts)
        keys, values = self._responses.read(layer, self._shape.responses)
        query = query.transpose(1, 2).reshape(*keys.shape[:2], -1, keys.shape[3]).float()  # grouped by key head
        scores = torch.cat([self._times_prompt(query, prompt_keys.mT), query @ keys.mT], dim=-1)
        weights = torch.add(self._bias(window), scores, alpha=scale).softmax(-1).to(values.dtype)
        on_prompt, on_response = weights.split([prompt_keys.shape[2], keys.shape[2]], dim=-1)
        return (self._times_prompt(on_prompt, prompt_values) + on_response @ values).flatten(1, 2)[None]

    def _bias(self, window: int) -> Tensor:
        """Return the additive mask, which hides empty cache entries and those outside the sliding window."""
        if window not in self._biases:
            unseen = (self._ages < 0) | (self._ages >= window) if window else self._ages < 0
            self._biases[window] = torch.zeros_like(unseen, dtype=torch.float32).masked_fill_(unseen, -torch.inf)
        return self._biases[window]

    def _times_prompt(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each row of [rows, key heads, queries per key head, size] by the matrix of its own prompt."""
        places, rows_in_grid = self._grid_indices(rows.shape[1])
        grid = rows.flatten(0, 1).index_select(0, rows_in_grid).view(*matrices.shape[:2], -1, rows.shape[3])
        products = (grid @ matrices).view(len(rows_in_grid), -1)
        return products.index_select(0, places).view(*rows.shape[:3], -1)

    def _grid_indices(self, heads: int) -> tuple[Tensor, Tensor]:
        """Return each (row, key head)'s index in a grid of [slots, key heads, seats], and the inverse mapping.

        The inverse is arbitrary for an empty cell.
        """
        if heads not in self._grids:
            device = self._rows.device
            slots, _ = self._shape.prompts
            lanes = self._shape.lanes
            places = (self._slots[:, None] * heads + torch.arange(heads, device=device)) * lanes + self._lanes[:, None]
            places = places.flatten()
            order = torch.arange(places.numel(), device=device)
            # A padding row lands in a real row's cell. It comes later, so taking the minimum keeps the real row.
            rows_in_grid = order.new_zeros(slots * heads * lanes).scatter_reduce_(
                0, places, order, "amin", include_self=False
            )
            self._grids[heads] = places, rows_in_grid
        return self._grids[heads]
