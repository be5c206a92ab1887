"""The built-in engine's decoder, which stores and reads the keys and values that rows begin with once for all of them.

A row's tokens are a shared part, which is in a *slot* of one cache, and a tail of its own in another. For the responses
to one prompt, the shared part is that prompt. In an episode's later turns, the earlier turns are in the tail.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.data.media import Media
from nemo_rl.models.experts.routing import RouteRecorder
from nemo_rl.models.families import family_of
from nemo_rl.models.fused.linear import fast_row_count
from nemo_rl.models.generation.builtin.caches import CacheLimits, KeyValueCache, StateCache, padded
from nemo_rl.models.generation.builtin.decoder import Prompt
from nemo_rl.models.generation.builtin.graph import GraphedStep
from nemo_rl.models.generation.builtin.prefill import Prefill
from nemo_rl.models.generation.builtin.prefix_cache import CachedSequence, PrefixCache
from nemo_rl.models.generation.builtin.step_mixer import Caches, StepMixer, StepShape
from nemo_rl.models.mixing.hook import hidden_states
from nemo_rl.models.mixing.prefix_tree import shared_length
from nemo_rl.models.vision import Vision
from nemo_rl.upload import upload

# Of different prompts. A step multiplies every slot by as many queries as the fullest one has.
_MOST_ROWS_IN_A_SLOT = 32


@dataclass
class _Row:
    prompt: np.ndarray
    slot: int
    shared: int  # the number of its tokens that are in the slot
    tail: int  # and of the others
    position: int  # of its next token
    routes: list[np.ndarray]  # the prompt's, and then each later token's
    fed: list[int] = field(default_factory=list)  # the tokens after the prompt


class SharedDecoder:
    """A `Decoder` for models whose tokens a `TokenMixer` can mix."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        vision: Vision | None,
        limits: CacheLimits,
        *,
        graphed: bool,
        records_routes: bool,
    ) -> None:
        self._records_routes = records_routes
        self._model = model
        self._device = device
        self._limits = limits
        self._prefill = Prefill(model, device, vision, records_routes)
        most_sequences = limits.cached_sequences(is_recurrent=family_of(model.config).recurrent_layer is not None)
        self._prefixes = PrefixCache(limits.cached_tokens(0), most_sequences)
        self._caches = Caches(KeyValueCache(), KeyValueCache(), StateCache())
        self._slots: dict[int, np.ndarray] = {}  # the tokens in each, which stay until it is needed for others
        self._rows: list[_Row] = []
        self._graph = GraphedStep(device) if graphed else None
        self._padded = partial(padded, graphed=graphed)

    def admit(self, prompts: Sequence[Prompt], media: Mapping[int, Media]) -> Tensor:
        arrays = [np.array(prompt, dtype=np.int64) for prompt in prompts]
        copies: dict[bytes, list[int]] = {}
        for index, prompt in enumerate(arrays):
            copies.setdefault(prompt.tobytes(), []).append(index)
        groups = list(copies.values())

        sizes = self._caches.sizes
        first_row = len(self._rows)
        num_rows, _ = self._padded(first_row + len(prompts), 0)
        rows_per_slot = Counter(row.slot for row in self._rows)
        rows: dict[int, _Row] = {}
        hidden: dict[int, Tensor | None] = {}
        for computed in self._prefill([arrays[group[0]] for group in groups], media, self._prefixes):
            slots = _Copies()
            tails = _Copies()
            for group, sequence in computed:
                slot, shared = self._slot_for(sequence, len(groups[group]), rows_per_slot, slots)
                for index in groups[group]:
                    routes = [] if sequence.routes is None else [sequence.routes]
                    tail = len(sequence.tokens) - shared
                    rows[index] = _Row(sequence.tokens, slot, shared, tail, sequence.next_position, routes)
                    hidden[index] = sequence.hidden
                    tails.add(first_row + index, 0, sequence.cells[shared:])
                    self._caches.states.write(num_rows, first_row + index, sequence.states)
            self._fill(self._caches.prompts, slots)
            self._fill(self._caches.responses, tails)
        if self._graph and self._caches.sizes != sizes:  # a cache was reallocated
            self._graph.forget()
        self._rows += [rows[index] for index in range(len(prompts))]
        return torch.stack([hidden[index] for index in range(len(prompts))])  # type: ignore[misc]

    def continues_a_response(self, prompt: Prompt) -> bool:
        sequence, length = self._prefixes.find(np.array(prompt, dtype=np.int64))
        return sequence is not None and sequence.hidden is None and length == len(sequence.tokens)

    def advance(self, tokens: Sequence[int]) -> Tensor:
        rows_per_slot: Counter[int] = Counter()
        table = []  # one line for each row, in the order in which `_step` unpacks the columns
        for token, row in zip(tokens, self._rows, strict=True):
            table.append((token, row.slot, rows_per_slot[row.slot], row.shared, row.tail, row.position))
            rows_per_slot[row.slot] += 1
            row.fed.append(token)
            row.tail += 1
            row.position += 1
        _, last_slot, last_lane, longest_shared, longest_tail, _ = map(max, zip(*table, strict=True))
        rows = fast_row_count(len(table)) if self._device.type == "cpu" else len(table)
        shape = StepShape(
            prompts=self._padded(last_slot + 1, longest_shared),
            responses=self._padded(rows, longest_tail + 1),
            lanes=self._padded(last_lane + 1, 0)[0],
        )
        columns = F.pad(torch.tensor(table).T, (0, shape.responses[0] - len(table)))
        if self._graph:
            return self._graph(self._step, shape, columns)[: len(table)]
        recorder = RouteRecorder() if self._records_routes else None
        hidden = self._step(shape, upload(columns, self._device), recorder)
        if recorder and (routes := recorder.routes()) is not None:
            for row, own in zip(self._rows, routes.numpy(), strict=False):
                row.routes.append(own[None])
        return hidden[: len(table)]

    def newest_routes(self) -> list[np.ndarray | None]:
        return [row.routes[-1] if row.routes else None for row in self._rows]

    def keep(self, rows: Sequence[int]) -> None:
        if self._limits.has_later_turns:
            self._remember(sorted(set(range(len(self._rows))) - set(rows)))
        self._rows = [self._rows[row] for row in rows]
        moves = {new: old for new, old in enumerate(rows) if new != old}
        self._caches.responses.move({new: old for new, old in moves.items() if self._rows[new].tail})
        self._caches.states.move(moves)

    def _step(self, shape: StepShape, columns: Tensor, recorder: RouteRecorder | None = None) -> Tensor:
        ids, slots, lanes, shared_lengths, tail_lengths, positions = columns
        mixer = StepMixer(self._caches, shape, slots, lanes, shared_lengths, tail_lengths)
        return hidden_states(self._model, mixer, recorder, input_ids=ids[None], position_ids=positions[None])

    def _slot_for(
        self, prompt: CachedSequence, rows: int, rows_per_slot: Counter[int], to_fill: "_Copies"
    ) -> tuple[int, int]:
        """Return the slot for a prompt's rows, and how many of its tokens are there. `to_fill` gets a new slot."""
        lengths = {}
        for slot, tokens in self._slots.items():
            length = shared_length(tokens, prompt.tokens)
            if length == len(prompt.tokens) or rows_per_slot[slot] + rows <= _MOST_ROWS_IN_A_SLOT:
                lengths[slot] = length
        slot = max(lengths, key=lengths.__getitem__, default=0)
        shared = lengths.get(slot, 0)
        tail = len(prompt.tokens) - shared
        # Each step would read the tail once for each row, and a slot of their own once.
        if rows * tail > shared or tail > self._limits.longest_tail(len(prompt.tokens)):
            slot = next(slot for slot in count() if not rows_per_slot[slot])
            shared = len(prompt.tokens)
            self._slots[slot] = prompt.tokens
            to_fill.add(slot, 0, prompt.cells)
        rows_per_slot[slot] += rows
        return slot, shared

    def _fill(self, cache: KeyValueCache, copies: "_Copies") -> None:
        """Copy tokens from the prefix cache."""
        if not copies:
            return
        extent = self._padded(*copies.extent)
        slots, positions, cells = copies.on(self._device)
        for layer in self._prefixes.layers:
            key = self._prefixes.read((layer, "keys"), cells)
            value = self._prefixes.read((layer, "values"), cells)
            cache.write(layer, extent, slots, positions, key, value)

    def _remember(self, finished: list[int]) -> None:
        """Put these rows into the prefix cache, for the next turns of their episodes."""
        prefixes = self._prefixes
        prefixes.most_tokens = self._limits.cached_tokens(self._caches.prompts.tokens + self._caches.responses.tokens)
        from_slots = _Copies()
        from_tails = _Copies()
        held = []
        for index in (index for index in finished if self._rows[index].fed):
            row = self._rows[index]
            tokens = np.concatenate([row.prompt, row.fed])
            routes = np.concatenate(row.routes) if row.routes else None
            known = prefixes.cells_of_the_start(tokens, routes)
            prefixes.hold(known)
            cells = np.concatenate([known, prefixes.allocate(len(tokens) - len(known))])
            first_in_tail = max(len(known), row.shared)
            from_slots.add(row.slot, len(known), cells[len(known) : row.shared])
            from_tails.add(index, first_in_tail - row.shared, cells[first_in_tail:])
            # It is added before its cells are written, so that the next rows can share them.
            prefixes.add(CachedSequence(tokens, cells, self._caches.states.copy_of(index), routes))
            held.append(cells)
        for cache, copies in [(self._caches.prompts, from_slots), (self._caches.responses, from_tails)]:
            if copies:
                slots, positions, targets = copies.on(self._device)
                for layer in prefixes.layers:
                    keys, values = cache.read(layer, copies.extent)
                    prefixes.write((layer, "keys"), targets, keys[slots, :, positions])
                    prefixes.write((layer, "values"), targets, values[slots, :, positions])
        for cells in held:
            prefixes.release(cells)


class _Copies:
    """Tokens to copy between cells of the prefix cache and a `KeyValueCache`, so that each layer needs one copy."""

    def __init__(self) -> None:
        self._tables: list[np.ndarray] = []
        self.extent = 0, 0  # the slots and tokens that they reach

    def __bool__(self) -> bool:
        return bool(self._tables)

    def add(self, slot: int, start: int, cells: np.ndarray) -> None:
        """Pair these cells with a slot's tokens from `start` on."""
        if len(cells):
            self._tables.append(np.stack([np.full_like(cells, slot), start + np.arange(len(cells)), cells]))
            self.extent = max(self.extent[0], slot + 1), max(self.extent[1], start + len(cells))

    def on(self, device: torch.device) -> tuple[Tensor, ...]:
        """Return each token's slot, its position there and its cell."""
        return upload(torch.from_numpy(np.concatenate(self._tables, axis=1)), device).unbind()
