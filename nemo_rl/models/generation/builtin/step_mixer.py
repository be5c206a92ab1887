"""The token mixing of one decoding step, over the built-in engine's caches."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl.models.generation.builtin.caches import Extent, KeyValueCache, StateCache
from nemo_rl.models.mixing.interface import AttentionRule, Recurrence, Visibility
from nemo_rl.models.mixing.scan import recurrent_step
from nemo_rl.models.mixing.tiled import softmax_with_sinks


class Caches(NamedTuple):
    """All that a decoder keeps between steps."""

    prompts: KeyValueCache  # with a slot for each prompt that rows share
    responses: KeyValueCache  # with a slot for each row, which has all its tokens after the shared ones
    states: StateCache  # with a slot for each row

    @property
    def sizes(self) -> list[list[torch.Size]]:
        return [cache.sizes for cache in self]


class StepShape(NamedTuple):
    """The numbers that determine the sizes of all tensors in a decoding step."""

    prompts: Extent
    responses: Extent
    lanes: int  # the most rows that share one prompt


class StepMixer:
    """A `TokenMixer` for one decoding step, with one new token for each row.

    Row i's response is in slot i of the response cache, and its prompt is in slot `slots[i]` of the prompt cache.
    `lanes[i]` numbers it among the rows that share this prompt, so that one matrix product serves all of them.

    No tensor's value is read on the host, so a CUDA graph can capture the step.
    """

    def __init__(
        self,
        caches: Caches,
        shape: StepShape,
        slots: Tensor,
        lanes: Tensor,
        prompt_lengths: Tensor,
        lengths: Tensor,
    ) -> None:
        self._prompts, self._responses, self._states = caches
        self._shape = shape
        self._slots = slots
        self._lanes = lanes
        self._lengths = lengths
        self._rows = torch.arange(len(lengths), device=lengths.device)
        self.positions = prompt_lengths + lengths
        # The position of each cached key in its row's sequence, or -1 where there is none.
        in_prompt = torch.arange(shape.prompts[1], device=lengths.device)
        in_response = torch.arange(shape.responses[1], device=lengths.device)
        prompt_positions = torch.where(in_prompt < prompt_lengths[:, None], in_prompt, -1)
        response_positions = torch.where(in_response <= lengths[:, None], prompt_lengths[:, None] + in_response, -1)
        self._key_positions = torch.cat([prompt_positions, response_positions], dim=1)
        self._biases: dict[tuple[Visibility, int], Tensor] = {}
        self._cells: dict[tuple[int, int], Tensor] = {}
        self._grids: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        rows, key_heads, size = key.shape
        stores = self._responses.stores(layer, self._shape.responses, key, value)
        cells = self._newest_cells(key_heads, stores[0].shape[2])
        for store, new in zip(stores, (key, value), strict=True):
            store.view(-1, store.shape[3]).index_copy_(0, cells, new.flatten(0, 1).to(store.dtype))
        prompt_keys, prompt_values = self._prompts.matrices(layer, self._shape.prompts)
        keys, values = self._responses.matrices(layer, self._shape.responses)

        # From here on, the first dimension has each key head of each row, and the second has its queries.
        query = query.reshape(rows * key_heads, -1, size).to(keys.dtype)
        scores = torch.cat([self._times_prompt(_scores, query, prompt_keys), _scores(query, keys)], dim=-1)
        bias = self._bias(rule.visibility, key_heads)
        if rule.cap:
            scores = rule.capped(scores.mul_(rule.scale)).add_(bias)
        else:
            scores = torch.add(bias, scores, alpha=rule.scale)
        sinks = None if rule.sinks is None else rule.sinks.float().view(key_heads, -1, 1).repeat(rows, 1, 1)
        weights = softmax_with_sinks(scores, sinks)[0].to(values.dtype)
        on_prompt, on_response = weights.split_with_sizes([prompt_keys.shape[2], keys.shape[2]], dim=-1)
        output = self._times_prompt(torch.bmm, on_prompt, prompt_values).add_(torch.bmm(on_response, values))
        return output.view(rows, -1, values.shape[2])

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        earlier = self._states.read((layer, "convolution"), len(inputs))
        window = torch.cat([earlier, inputs[:, None]], dim=1)
        earlier.copy_(window[:, 1:])
        outputs = (window * weight.T.float().contiguous()).sum(1)
        if bias is not None:
            outputs += bias
        return outputs.to(inputs.dtype)

    def scan(self, layer: int, recurrence: Recurrence) -> Tensor:
        return recurrent_step(recurrence, self._states.read((layer, "recurrence"), len(recurrence.value)))

    def _newest_cells(self, heads: int, capacity: int) -> Tensor:
        """Return where each row's new token goes for each key head, in a flattened cache of `capacity` tokens."""
        if (heads, capacity) not in self._cells:
            first_cells = capacity * torch.arange(len(self._rows) * heads, device=self._rows.device)
            self._cells[heads, capacity] = (first_cells.view(-1, heads) + self._lengths[:, None]).flatten()
        return self._cells[heads, capacity]

    def _bias(self, visibility: Visibility, heads: int) -> Tensor:
        """Return the additive mask, which hides empty cache entries and those too early to be seen."""
        if (visibility, heads) not in self._biases:
            unseen = self._key_positions < visibility.first_position(self.positions)[:, None]
            bias = torch.zeros_like(unseen, dtype=torch.float32).masked_fill_(unseen, -torch.inf)
            self._biases[visibility, heads] = bias[:, None, None].expand(-1, heads, -1, -1).flatten(0, 1)
        return self._biases[visibility, heads]

    def _times_prompt(self, product: Callable[[Tensor, Tensor], Tensor], rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each matrix of [rows x key heads, queries, size] by that of its own prompt and key head."""
        places, rows_in_grid = self._grid_indices(len(rows) // len(self._rows))
        grid = rows.index_select(0, rows_in_grid).view(len(matrices), -1, rows.shape[2])
        return product(grid, matrices).view(len(rows_in_grid), rows.shape[1], -1).index_select(0, places)

    def _grid_indices(self, heads: int) -> tuple[Tensor, Tensor]:
        """Return each (row, key head)'s index in a grid of [slots, key heads, lanes], and the inverse mapping.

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


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Multiply two stacks of matrices, with a result in fp32."""
    if keys.dtype == torch.float32:
        return torch.bmm(queries, keys)
    return torch.bmm(queries, keys, out_dtype=torch.float32)
