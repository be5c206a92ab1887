"""Running a model one token at a time, for rows that come and go."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from nemo_rl.data.media import Media

Prompt = tuple[int, ...]


class Decoder(Protocol):
    def admit(self, prompts: Sequence[Prompt], media: Mapping[int, Media]) -> Tensor:
        """Append a row for each prompt, and return the hidden states that give their first tokens."""

    def advance(self, tokens: Sequence[int]) -> Tensor:
        """Feed each row a token, and return the hidden states that give the next ones."""

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with these rows only, in this order."""


class NativeDecoder:
    """A row at a time, on the model's own cache: slow, but right for layers that keep a state of their own."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._caches: list[Any] = []
        parameters = inspect.signature(model.base_model.forward).parameters  # the name varies with the release
        self._cache_argument = next(name for name in ("cache", "cache_params", "past_key_values") if name in parameters)

    def admit(self, prompts: Sequence[Prompt], media: Mapping[int, Media]) -> Tensor:
        caches = {prompt: DynamicCache(config=self._model.config) for prompt in prompts}
        hidden = {prompt: self._feed(prompt, cache) for prompt, cache in caches.items()}
        self._caches += [copy.deepcopy(caches[prompt]) for prompt in prompts]
        return torch.stack([hidden[prompt] for prompt in prompts])

    def advance(self, tokens: Sequence[int]) -> Tensor:
        return torch.stack([self._feed([token], cache) for token, cache in zip(tokens, self._caches, strict=True)])

    def keep(self, rows: Sequence[int]) -> None:
        self._caches = [self._caches[row] for row in rows]

    def _feed(self, tokens: Sequence[int], cache: Any) -> Tensor:
        row = torch.tensor([tokens], device=self._device)
        output = self._model.base_model(input_ids=row, use_cache=True, **{self._cache_argument: cache})
        if not any(value is cache for value in output.values()):
            raise TypeError(f"a {self._model.config.model_type} model does not use the cache that it is given")
        return output.last_hidden_state[0, -1]
