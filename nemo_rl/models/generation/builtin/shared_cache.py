"""The keys and values of prompts and of responses, and attention over both."""

import torch
import torch.nn.functional as F
from torch import Tensor

_GROWTH = 64  # tokens


class Cache:
    """Each layer's keys and values as [slots, heads, tokens, size], grown on demand.

    Keys are kept in fp32: attention scores can be far too large for half precision to tell apart.
    """

    def __init__(self) -> None:
        self._layers: dict[int, list[Tensor]] = {}

    def write(
        self, layer: int, extent: tuple[int, int], slots: Tensor, positions: Tensor, key: Tensor, value: Tensor
    ) -> None:
        """Store token i of [1, heads, tokens, size] at (slots[i], positions[i]), which lie within `extent`."""
        key = key.float()
        if layer not in self._layers:
            self._layers[layer] = [new.new_zeros(0, new.shape[1], 0, new.shape[3]) for new in (key, value)]
        stores = self._layers[layer]
        for index, new in enumerate((key, value)):
            more_slots, more_tokens = extent[0] - stores[index].shape[0], extent[1] - stores[index].shape[2]
            if more_slots > 0 or more_tokens > 0:
                more_tokens = max(_GROWTH, more_tokens) if more_tokens > 0 else 0
                stores[index] = F.pad(stores[index], (0, 0, 0, more_tokens, 0, 0, 0, max(0, more_slots)))
            stores[index][slots, :, positions] = new[0].transpose(0, 1)

    def read(self, layer: int, extent: tuple[int, int]) -> list[Tensor]:
        return [store[: extent[0], :, : extent[1]] for store in self._layers[layer]]

    def move(self, sources: dict[int, int]) -> None:
        """Fill slots with the contents of others."""
        if sources:
            for stores in self._layers.values():
                for store in stores:
                    store[list(sources)] = store[list(sources.values())]


class StepAttention:
    """One new token for each row. Row i's response is in slot i. Its prompt is in `slots[i]`, where it takes
    seat `seats[i]` among the rows of that prompt, so that one matrix product serves them all."""

    def __init__(
        self,
        prompts: Cache,
        responses: Cache,
        slots: Tensor,
        seats: Tensor,
        prompt_lengths: Tensor,
        lengths: Tensor,
        device: torch.device,
    ) -> None:
        self._prompts, self._responses = prompts, responses
        self._prompt_extent = int(slots.max()) + 1, int(prompt_lengths.max())
        self._response_extent = len(lengths), int(lengths.max()) + 1
        self._width = int(seats.max()) + 1
        self._slots, self._seats, self._lengths = slots.to(device), seats.to(device), lengths.to(device)
        self._rows = torch.arange(len(lengths), device=device)
        # How many tokens ago each cached key was written, or -1 where there is none.
        before_end = prompt_lengths[:, None] - torch.arange(self._prompt_extent[1])
        prompt_ages = torch.where(before_end > 0, before_end + lengths[:, None], -1)
        response_ages = lengths[:, None] - torch.arange(self._response_extent[1])
        self._ages = torch.cat([prompt_ages, response_ages], dim=1)[:, None, None].to(device)
        self._unseen: dict[int, Tensor] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        self._responses.write(layer, self._response_extent, self._rows, self._lengths, key, value)
        prompt_keys, prompt_values = self._prompts.read(layer, self._prompt_extent)
        keys, values = self._responses.read(layer, self._response_extent)
        if window not in self._unseen:
            self._unseen[window] = (self._ages < 0) | (self._ages >= window) if window else self._ages < 0

        query = (
            query[0].float().transpose(0, 1).unflatten(1, (key.shape[1], -1)) * scale
        )  # [rows, key heads, its heads, size]
        scores = torch.cat([self._times_prompt(query, prompt_keys.mT), query @ keys.mT], dim=-1)
        weights = scores.masked_fill_(self._unseen[window], -torch.inf).softmax(-1).to(values.dtype)
        on_prompt, on_response = weights.split([prompt_keys.shape[2], keys.shape[2]], dim=-1)
        return (self._times_prompt(on_prompt, prompt_values) + on_response @ values).flatten(1, 2)[None]

    def _times_prompt(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each row times its own prompt's matrix."""
        grid = rows.new_zeros(len(matrices), rows.shape[1], self._width, *rows.shape[2:])
        grid[self._slots, :, self._seats] = rows
        return (grid.flatten(2, 3) @ matrices).unflatten(2, (self._width, -1))[self._slots, :, self._seats]
