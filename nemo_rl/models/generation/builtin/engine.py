"""Continuous batching: a row that finishes makes room for the next request."""

from collections import deque
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random

import torch
from torch import Tensor

from nemo_rl.distributed.slot import Slot
from nemo_rl.models.adapted_linear import add_frozen_adapter
from nemo_rl.models.attention.hook import use_our_attention
from nemo_rl.models.frozen_adapter import factor_names
from nemo_rl.models.generation.builtin.blocked_linear import block_weights, unblock_weights
from nemo_rl.models.generation.builtin.decoder import Decoder, NativeDecoder
from nemo_rl.models.generation.builtin.graph import can_be_graphed
from nemo_rl.models.generation.builtin.sampler import penalise, sample
from nemo_rl.models.generation.builtin.shared_decoder import SharedDecoder
from nemo_rl.models.generation.interface import EngineSpec, Factors, Progress, Request, Sampling
from nemo_rl.models.huggingface import LogitTransform, blank_model, can_pack, named_weights
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.vision import Vision


@dataclass
class _Row:
    request: Request
    random: Random
    tokens: list[int] = field(default_factory=list)

    @cached_property
    def kind(self) -> Sampling:
        """Rows of one kind are sampled together."""
        return replace(self.request.sampling, max_new_tokens=0, min_new_tokens=0)

    def append(self, token: int, logprob: float) -> Progress:
        self.tokens.append(token)
        sampling = self.request.sampling
        return Progress(
            [token], [logprob], token in sampling.stop_tokens or len(self.tokens) == sampling.max_new_tokens
        )


class BuiltinEngine:
    applies_adapter = True

    def __init__(self, spec: EngineSpec, slot: Slot) -> None:
        config = spec.recipe.config()
        self._device = slot.device
        assert spec.options.max_num_seqs
        self._capacity = spec.options.max_num_seqs
        self._model = blank_model(config, compute_dtype(spec.precision, slot.device), slot.device)
        add_frozen_adapter(self._model, spec.adapter_ranks)
        self._weights = named_weights(self._model)
        self._keeps_base = spec.has_a_fixed_base
        self._kept: dict[str, Tensor] = {}  # in the CPU's memory, for after a sleep
        self._transform = LogitTransform.of(config)
        self._packed = can_pack(config)
        if self._packed:
            use_our_attention(self._model)
        self._vision = Vision(self._model, processor) if (processor := spec.recipe.processor()) else None
        self._graphed = spec.options.cuda_graphs and can_be_graphed(self._model, slot.device)
        self._queue: deque[Request] = deque()
        self._rows: list[_Row] = []
        self.sleep()

    def add(self, request: Request) -> None:
        self._queue.append(request)

    @torch.inference_mode()
    def abort(self, ids: set[int]) -> None:
        self._queue = deque(request for request in self._queue if request.id not in ids)
        self._remove(ids)

    @torch.inference_mode()
    def step(self) -> dict[int, Progress]:
        hidden = [self._decoder.advance([row.tokens[-1] for row in self._rows])] if self._rows else []
        new = [self._queue.popleft() for _ in range(min(len(self._queue), self._capacity - len(self._rows)))]
        if new:
            media = {token: own for request in new for token, own in request.media.items()}
            hidden.append(self._decoder.admit([request.tokens for request in new], media))
            self._rows += [_Row(request, Random(request.seed)) for request in new]
        if not hidden:
            return {}
        gained = self._extend(self._transform(self._model.get_output_embeddings()(torch.cat(hidden))))
        if finished := {key for key, progress in gained.items() if progress.finished}:
            self._remove(finished)
        return gained

    def _extend(self, logits: Tensor) -> dict[int, Progress]:
        """Give each row its next token."""
        alike: dict[Sampling, list[int]] = {}
        for index, (row, own) in enumerate(zip(self._rows, logits, strict=True)):
            penalise(own, row.request, row.tokens)
            alike.setdefault(row.kind, []).append(index)
        gained = {}
        for sampling, indices in alike.items():
            rows = [self._rows[index] for index in indices]
            theirs = logits if len(alike) == 1 else logits[indices]
            drawn = sample(theirs, sampling, [row.random.random() for row in rows])
            for row, token, logprob in zip(rows, *drawn, strict=True):
                gained[row.request.id] = row.append(token, logprob)
        return gained

    def _remove(self, ids: set[int]) -> None:
        """Close the gaps with the last rows, so that few caches have to move."""
        staying = [index for index, row in enumerate(self._rows) if row.request.id not in ids]
        if not staying:
            return self._clear()
        last = iter(reversed(staying))
        order = [next(last) if self._rows[index].request.id in ids else index for index in range(len(staying))]
        self._decoder.keep(order)
        self._rows = [self._rows[index] for index in order]

    def _clear(self) -> None:
        self._rows = []
        model, device = self._model, self._device
        self._decoder: Decoder = (
            SharedDecoder(model, device, self._vision, self._graphed) if self._packed else NativeDecoder(model, device)
        )

    def begin_load(self) -> None:
        self._queue.clear()
        self._clear()
        if not self._keeps_base:
            self.sleep()
        for name, tensor in self._kept.items():
            if not self._weights[name].numel():
                self._weights[name].data = tensor.to(self._device)

    def load(self, weights: dict[str, Tensor]) -> None:
        for name, tensor in weights.items():
            self._weights[name].data = tensor.to(self._weights[name])
            if self._keeps_base:
                self._kept[name] = self._weights[name].data.cpu()

    def load_adapter(self, adapter: dict[str, Factors]) -> None:
        for layer, factors in adapter.items():
            for name, factor in zip(factor_names(layer), factors, strict=True):
                self._weights[name].data = factor.to(self._weights[name], copy=True)

    def finish_load(self, version: int) -> None:
        block_weights(self._model)

    def sleep(self) -> None:
        self._queue.clear()
        self._clear()
        unblock_weights(self._model)
        for weight in self._weights.values():
            weight.data = weight.new_empty(0)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
