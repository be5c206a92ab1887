"""The built-in engine's decoder, which computes, stores and reads a prompt's keys and values once for all its rows."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.data.media import Media
from nemo_rl.models.experts.routing import RouteRecorder
from nemo_rl.models.generation.builtin.caches import KeyValueCache, StateCache, StateName, padded
from nemo_rl.models.generation.builtin.decoder import Prompt
from nemo_rl.models.generation.builtin.graph import GraphedStep
from nemo_rl.models.generation.builtin.prefill_mixer import PrefillMixer
from nemo_rl.models.generation.builtin.step_mixer import Caches, StepMixer, StepShape
from nemo_rl.models.mixing.hook import hidden_states
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.models.vision import Vision

_PREFILL_TOKENS = 4096  # the most prompt tokens in one forward pass


@dataclass
class _Prefill:
    """A prompt that has been computed."""

    slot: int  # in the prompts' cache
    hidden: Tensor  # at the prompt's last token
    position: int  # The position of the next token. An image may take fewer positions than tokens.
    states: dict[StateName, Tensor]  # of the recurrent layers, which each row copies and carries on
    routes: np.ndarray | None  # the experts of each of its tokens


@dataclass
class _Row:
    prompt: Prompt
    prefill: _Prefill
    newest_routes: np.ndarray | None
    length: int = 0  # in the responses' cache


class SharedDecoder:
    """A `Decoder` for models whose tokens a `TokenMixer` can mix."""

    def __init__(
        self, model: Any, device: torch.device, vision: Vision | None, *, graphed: bool, records_routes: bool
    ) -> None:
        self._records_routes = records_routes
        self._model = model
        self._vision = vision
        self._device = device
        self._caches = Caches(KeyValueCache(), KeyValueCache(), StateCache())
        self._rows: list[_Row] = []
        self._graph = GraphedStep(device) if graphed else None
        self._padded = partial(padded, graphed=graphed)

    def admit(self, prompts: Sequence[Prompt], media: Mapping[int, Media]) -> Tensor:
        known = {row.prompt: row.prefill for row in self._rows}
        taken = {prefill.slot for prefill in known.values()}
        free = (slot for slot in count() if slot not in taken)
        sizes = self._caches.sizes
        for chunk in _chunks([prompt for prompt in dict.fromkeys(prompts) if prompt not in known]):
            known.update(zip(chunk, self._prefill(chunk, [next(free) for _ in chunk], media), strict=True))
        slots, _ = self._padded(len(self._rows) + len(prompts), 0)
        self._caches.states.write(slots, len(self._rows), [known[prompt].states for prompt in prompts])
        if self._graph and self._caches.sizes != sizes:  # a cache was reallocated
            self._graph.forget()
        self._rows += [_Row(prompt, known[prompt], known[prompt].routes) for prompt in prompts]
        return torch.stack([known[prompt].hidden for prompt in prompts])

    def advance(self, tokens: Sequence[int]) -> Tensor:
        rows_per_prompt: Counter[int] = Counter()
        table = []  # one line for each row, in the order in which `_step` unpacks the columns
        for token, row in zip(tokens, self._rows, strict=True):
            slot = row.prefill.slot
            table.append((token, slot, rows_per_prompt[slot], len(row.prompt), row.length, row.prefill.position))
            rows_per_prompt[slot] += 1
            row.length += 1
        _, last_slot, last_lane, longest_prompt, longest_response, _ = map(max, zip(*table, strict=True))
        shape = StepShape(
            prompts=self._padded(last_slot + 1, longest_prompt),
            responses=self._padded(len(table), longest_response + 1),
            lanes=self._padded(last_lane + 1, 0)[0],
        )
        columns = F.pad(torch.tensor(table).T, (0, shape.responses[0] - len(table)))
        if self._graph:
            return self._graph(self._step, shape, columns)[: len(table)]
        recorder = self._new_recorder()
        hidden = self._step(shape, columns.to(self._device), recorder)
        if recorder and (routes := recorder.routes()) is not None:
            for row, own in zip(self._rows, routes.numpy(), strict=False):
                row.newest_routes = own[None]
        return hidden[: len(table)]

    def newest_routes(self) -> list[np.ndarray | None]:
        return [row.newest_routes for row in self._rows]

    def _new_recorder(self) -> RouteRecorder | None:
        return RouteRecorder() if self._records_routes else None

    def keep(self, rows: Sequence[int]) -> None:
        self._rows = [self._rows[row] for row in rows]
        moves = {new: old for new, old in enumerate(rows) if new != old}
        self._caches.responses.move({new: old for new, old in moves.items() if self._rows[new].length})
        self._caches.states.move(moves)

    def _step(self, shape: StepShape, columns: Tensor, recorder: RouteRecorder | None = None) -> Tensor:
        ids, slots, lanes, prompt_lengths, lengths, starts = columns
        mixer = StepMixer(self._caches, shape, slots, lanes, prompt_lengths, lengths)
        return hidden_states(self._model, mixer, recorder, input_ids=ids[None], position_ids=(starts + lengths)[None])

    def _prefill(self, prompts: list[Prompt], slots: list[int], media: Mapping[int, Media]) -> list[_Prefill]:
        """Compute some prompts as one prefix tree, and write their keys and values to these slots of the cache."""
        tree = PrefixTree.of([torch.tensor(prompt) for prompt in prompts])
        extent = self._padded(max(slots) + 1, max(map(len, prompts)))
        mixer = PrefillMixer(tree, self._device, self._caches.prompts, extent, slots)
        inputs: dict[str, Any] = {
            "input_ids": tree.tokens[None].to(self._device),
            "position_ids": mixer.positions[None],
        }
        if self._vision:
            inputs = self._vision.inputs(inputs["input_ids"], inputs["position_ids"], tree.paths, media)
        recorder = self._new_recorder()
        hidden = hidden_states(self._model, mixer, recorder, **inputs)
        routes = recorder.routes() if recorder else None
        ends = [int(path[-1]) for path in tree.paths]
        next_positions = (inputs["position_ids"].flatten(0, -2)[0, ends] + 1).tolist()
        return [
            _Prefill(slot, hidden[end].clone(), position, states, None if routes is None else routes[path].numpy())
            for slot, end, position, states, path in zip(
                slots, ends, next_positions, mixer.states, tree.paths, strict=True
            )
        ]


def _chunks(prompts: list[Prompt]) -> Iterator[list[Prompt]]:
    """Split prompts into chunks of at most `_PREFILL_TOKENS` tokens. A longer prompt is a chunk by itself."""
    chunk: list[Prompt] = []
    for prompt in prompts:
        if chunk and sum(map(len, chunk)) + len(prompt) > _PREFILL_TOKENS:
            yield chunk
            chunk = []
        chunk.append(prompt)
    if chunk:
        yield chunk
