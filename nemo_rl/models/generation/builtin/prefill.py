"""Computing prompts for the built-in engine: only those of their tokens that its prefix cache does not have."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl.data.media import Media
from nemo_rl.models.experts.routing import RouteRecorder
from nemo_rl.models.families import family_of
from nemo_rl.models.generation.builtin.prefix_cache import CachedSequence, Match, PrefixCache
from nemo_rl.models.mixing.hook import hidden_states
from nemo_rl.models.mixing.interface import StateName
from nemo_rl.models.mixing.prefix_tree import PrefixTree, before_the_image, shared_length
from nemo_rl.models.mixing.tree import TreeMixer
from nemo_rl.models.vision import Vision
from nemo_rl.upload import upload

# The limits of one forward pass, which a single prompt may exceed.
PREFILL_TOKENS = 4096  # that it computes
_ATTENDED_TOKENS = 65536  # of all its prompts, because the attention kernel copies the keys that they share

_LEAST_FOR_A_STATE = 64  # the tokens that a recurrent state must save for it to be kept where prompts part


class Prefill:
    """Runs prompts through the model, and puts them into the prefix cache."""

    def __init__(self, model: Any, device: torch.device, vision: Vision | None, records_routes: bool) -> None:
        self._model = model
        self._device = device
        self._vision = vision
        self._records_routes = records_routes
        self._is_recurrent = family_of(model.config).recurrent_layer is not None

    def __call__(
        self, prompts: Sequence[np.ndarray], media: Mapping[int, Media], cache: PrefixCache
    ) -> Iterator[list[tuple[int, CachedSequence]]]:
        """Yield the distinct `prompts` by index, a few at a time. Their cells are valid until the next few."""
        cached = [(index, cache.get(prompt)) for index, prompt in enumerate(prompts)]
        ready = {index: sequence for index, sequence in cached if sequence and sequence.hidden is not None}
        if ready:
            yield list(ready.items())
        # In this order, prompts that begin alike are in the same pass or in consecutive ones.
        waiting = sorted(set(range(len(prompts))) - set(ready), key=lambda index: prompts[index].tobytes())
        while waiting:
            count = self._how_many_fit([prompts[index] for index in waiting], cache)
            chunk = [prompts[index] for index in waiting[:count]]
            forks = self._forks([prompts[index] for index in waiting[: count + 1]], count, cache)
            # The cache drops the oldest sequences first, and more prompts will need a fork than any one prompt.
            computed = self._compute([*chunk, *forks], media, cache)
            yield list(zip(waiting[:count], computed, strict=False))
            for sequence in computed:
                cache.add(sequence)
                cache.release(sequence.cells)
            del waiting[:count]

    def _how_many_fit(self, prompts: list[np.ndarray], cache: PrefixCache) -> int:
        computed = 0
        attended = 0
        for count, prompt in enumerate(prompts):
            shared = shared_length(prompts[count - 1], prompt) if count else 0
            computed += len(prompt) - max(shared, cache.find(prompt).length)
            attended += len(prompt)
            if count and (computed > PREFILL_TOKENS or attended > _ATTENDED_TOKENS):
                return count
        return len(prompts)

    def _forks(self, prompts: list[np.ndarray], count: int, cache: PrefixCache) -> list[np.ndarray]:
        """Return the prefixes after which the first `count` prompts part from others, such as a system prompt.

        Computing those as sequences of their own costs nothing, and gives later prompts a recurrent state.
        """
        if not self._is_recurrent:
            return []
        forks = {}
        for index, prompt in enumerate(prompts[:count]):
            shared = shared_length(prompt, prompts[index + 1]) if index + 1 < len(prompts) else 0
            length = before_the_image(prompt, max(shared, cache.longest_shared(prompt).length))
            has_media = (prompt[:length] < 0).any() and (prompt[length:] < 0).any()  # a video may go on after it
            if cache.find(prompt).length + _LEAST_FOR_A_STATE <= length < len(prompt) and not has_media:
                forks[prompt[:length].tobytes()] = prompt[:length]
        return list(forks.values())

    def _compute(
        self, prompts: list[np.ndarray], media: Mapping[int, Media], cache: PrefixCache
    ) -> list[CachedSequence]:
        """Run one pass. The caller must release the cells of each result."""
        matches = [cache.find(prompt) for prompt in prompts]
        sequences = [torch.from_numpy(prompt) for prompt in prompts]
        tree = PrefixTree.of(sequences, known=[match.length for match in matches])
        for match in matches:
            cache.hold(match.cells)
        new_cells = cache.allocate(len(tree.tokens))
        for path in tree.paths:
            cache.hold(new_cells[path.numpy()])
        cache.release(new_cells)

        past = _CachedPast(cache, tree, matches, new_cells, self._device)
        mixer = TreeMixer(tree, self._device, past)
        tokens = upload(tree.tokens[None], self._device)
        inputs: dict[str, Any] = {"input_ids": tokens, "position_ids": mixer.positions[None]}
        if self._vision:
            inputs = self._vision.inputs(tokens, mixer.positions[None], tree.paths, sequences, media)
        recorder = RouteRecorder() if self._records_routes else None
        hidden = hidden_states(self._model, mixer, recorder, **inputs)
        routes = recorder.routes() if recorder else None

        ends = [int(path[-1]) for path in tree.paths]
        next_positions = (inputs["position_ids"].flatten(0, -2)[0, ends] + 1).tolist()
        return [
            CachedSequence(
                tokens=prompt,
                cells=np.concatenate([match.cells, new_cells[path.numpy()]]),
                states=past.states[index],
                routes=None if routes is None else _all_routes(match, routes[path].numpy()),
                hidden=hidden[ends[index]].clone(),
                next_position=next_positions[index],
            )
            for index, (prompt, match, path) in enumerate(zip(prompts, matches, tree.paths, strict=True))
        ]


def _all_routes(match: Match, new_routes: np.ndarray) -> np.ndarray:
    if match.sequence is None or match.sequence.routes is None:
        return new_routes
    return np.concatenate([match.sequence.routes[: match.length], new_routes])


class _CachedPast:
    """A `Past` that reads the known tokens from the prefix cache, and writes the new ones to their cells.

    Attributes:
        states: For each sequence, the states that the recurrent layers have after its last token.
    """

    keeps = True

    def __init__(
        self, cache: PrefixCache, tree: PrefixTree, matches: list[Match], new_cells: np.ndarray, device: torch.device
    ) -> None:
        self._cache = cache
        self._matches = matches
        self._has_known_tokens = tree.whole is not tree
        cells = np.empty(len(tree.whole.tokens), dtype=np.int64)
        cells[tree.places.numpy()] = new_cells
        for match, path in zip(matches, tree.whole.paths, strict=True):
            cells[path[: match.length].numpy()] = match.cells
        self._new_cells = upload(torch.from_numpy(new_cells), device)
        self._all_cells = upload(torch.from_numpy(cells), device)
        self.states: list[dict[StateName, Tensor]] = [{} for _ in matches]

    def with_known_tokens(self, name: StateName, own: Tensor) -> Tensor:
        self._cache.write(name, self._new_cells, own)
        return self._cache.read(name, self._all_cells) if self._has_known_tokens else own

    def initial_states(self, name: StateName) -> Tensor | None:
        states = [match.sequence.states[name] if match.sequence and match.length else None for match in self._matches]
        known = next((state for state in states if state is not None), None)
        if known is None:
            return None
        return torch.stack([torch.zeros_like(known) if state is None else state for state in states])

    def keep(self, name: StateName, states: Tensor, output: Tensor) -> Tensor:
        _, kind = name
        if kind not in ("keys", "values"):  # those are in the cache already
            for own, state in zip(self.states, states, strict=True):
                own[name] = state.clone()  # so that each sequence's memory is freed with it
        return output
