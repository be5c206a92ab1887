"""The decoder protocol of the built-in engine, and its fallback that uses the model's own cache."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from nemo_rl.data.media import Media

Prompt = Sequence[int]


class Decoder(Protocol):
    """Runs a model one token at a time on a batch of sequences (rows), which can be added and dropped."""

    def admit(self, prompts: Sequence[Prompt], media: Mapping[int, Media]) -> Tensor:
        """Prefill the prompts, append a row for each, and return the hidden states that predict their first tokens."""

    def continues_a_response(self, prompt: Prompt) -> bool:
        """Return whether a prompt begins with a finished row's tokens, which are still cached."""

    def advance(self, tokens: Sequence[int]) -> Tensor:
        """Feed each row one token, and return the hidden states that predict the next ones."""

    def keep(self, rows: Sequence[int]) -> None:
        """Keep only these rows, in this order."""

    def newest_routes(self) -> list[np.ndarray | None]:
        """Return for each row the experts of its prompt if it was just admitted, and else those of its last token."""


class NativeDecoder:
    """Decodes one row at a time with transformers' own cache. It is slow, but works for any kind of layer."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._caches: list[Any] = []
        parameters = inspect.signature(model.base_model.forward).parameters  # the argument's name varies by release
        self._cache_argument = next(name for name in ("cache", "cache_params", "past_key_values") if name in parameters)

    def admit(self, prompts: Sequence[Prompt], media: Mapping[int, Media]) -> Tensor:
        prompts = [tuple(map(int, prompt)) for prompt in prompts]
        caches = {prompt: DynamicCache(config=self._model.config) for prompt in prompts}
        hidden = {prompt: self._feed(prompt, cache) for prompt, cache in caches.items()}
        self._caches += [copy.deepcopy(caches[prompt]) for prompt in prompts]
        return torch.stack([hidden[prompt] for prompt in prompts])

    def continues_a_response(self, prompt: Prompt) -> bool:
        return False

    def advance(self, tokens: Sequence[int]) -> Tensor:
        return torch.stack([self._feed([token], cache) for token, cache in zip(tokens, self._caches, strict=True)])

    def keep(self, rows: Sequence[int]) -> None:
        self._caches = [self._caches[row] for row in rows]

    def newest_routes(self) -> list[np.ndarray | None]:
        return [None] * len(self._caches)

    def _feed(self, tokens: Sequence[int], cache: Any) -> Tensor:
        row = torch.tensor([tokens], device=self._device)
        output = self._model.base_model(input_ids=row, use_cache=True, **{self._cache_argument: cache})
        if not any(value is cache for value in output.values()):
            raise TypeError(f"a {self._model.config.model_type} model does not use the cache that it is given")
        return output.last_hidden_state[0, -1]
