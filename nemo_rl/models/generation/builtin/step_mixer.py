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
        self._biases: dict[Visibility, Tensor] = {}
        self._grids: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        self._responses.write(
            layer, self._shape.responses, self._rows, self._lengths, key[0].transpose(0, 1), value[0].transpose(0, 1)
        )
        prompt_keys, prompt_values = self._prompts.read(layer, self._shape.prompts)
        keys, values = self._responses.read(layer, self._shape.responses)
        query = query.transpose(1, 2).reshape(*keys.shape[:2], -1, keys.shape[3]).to(keys.dtype)  # grouped by key head
        scores = torch.cat([self._times_prompt(_scores, query, prompt_keys), _scores(query, keys)], dim=-1)
        scores = rule.capped(scores.mul_(rule.scale)).add_(self._bias(rule.visibility))
        sinks = None if rule.sinks is None else rule.sinks.float().view(keys.shape[1], -1, 1)
        weights = softmax_with_sinks(scores, sinks)[0].to(values.dtype)
        on_prompt, on_response = weights.split([prompt_keys.shape[2], keys.shape[2]], dim=-1)
        return (self._times_prompt(torch.matmul, on_prompt, prompt_values) + on_response @ values).flatten(1, 2)[None]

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

    def _bias(self, visibility: Visibility) -> Tensor:
        """Return the additive mask, which hides empty cache entries and those too early to be seen."""
        if visibility not in self._biases:
            unseen = self._key_positions < visibility.first_position(self.positions)[:, None]
            bias = torch.zeros_like(unseen, dtype=torch.float32).masked_fill_(unseen, -torch.inf)
            self._biases[visibility] = bias[:, None, None]
        return self._biases[visibility]

    def _times_prompt(self, product: Callable[[Tensor, Tensor], Tensor], rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each row of [rows, key heads, queries per key head, size] by the matrix of its own prompt."""
        places, rows_in_grid = self._grid_indices(rows.shape[1])
        grid = rows.flatten(0, 1).index_select(0, rows_in_grid).view(*matrices.shape[:2], -1, rows.shape[3])
        products = product(grid, matrices).view(len(rows_in_grid), -1)
        return products.index_select(0, places).view(*rows.shape[:3], -1)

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
    """Multiply [slots, key heads, queries, size] by [slots, key heads, keys, size], with a result in fp32."""
    if keys.dtype == torch.float32:
        return queries @ keys.mT
    scores = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
    return scores.unflatten(0, keys.shape[:2])
