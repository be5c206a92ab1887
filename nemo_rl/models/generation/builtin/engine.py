"""The built-in engine, with continuous batching: a finished sequence makes room for the next request."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from random import Random

import numpy as np
import torch
from torch import Tensor

from nemo_rl.distributed.slot import Slot
from nemo_rl.models.adapted_layers import add_frozen_adapter
from nemo_rl.models.experts.balancing import router_biases
from nemo_rl.models.experts.routing import layers_with_experts, use_routing
from nemo_rl.models.experts.stacked import use_grouped_experts
from nemo_rl.models.four_bit.layers import blank_four_bit_model
from nemo_rl.models.frozen_adapter import factor_names
from nemo_rl.models.fused.layers import use_fused_layers
from nemo_rl.models.fused.linear import is_plain, plain_forward
from nemo_rl.models.generation.builtin.caches import CacheLimits
from nemo_rl.models.generation.builtin.decoder import Decoder, NativeDecoder
from nemo_rl.models.generation.builtin.graph import can_be_graphed
from nemo_rl.models.generation.builtin.sampler import apply_penalties, sample
from nemo_rl.models.generation.builtin.shared_decoder import SharedDecoder
from nemo_rl.models.generation.interface import EngineSpec, Factors, Progress, Request, Sampling
from nemo_rl.models.huggingface import LogitTransform, blank_model, can_pack, named_weights
from nemo_rl.models.mixing.hook import use_token_mixer
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.vision import Vision


@dataclass
class _Sequence:
    """A request that is being decoded."""

    request: Request
    random: Random
    tokens: list[int] = field(default_factory=list)

    @cached_property
    def batch_key(self) -> Sampling:
        """The sampling settings without the lengths. Sequences with equal keys are sampled in one call."""
        return replace(self.request.sampling, max_new_tokens=0, min_new_tokens=0)

    def append(self, token: int, logprob: float, kept: list[np.ndarray], routes: np.ndarray | None) -> Progress:
        self.tokens.append(token)
        sampling = self.request.sampling
        finished = token in sampling.stop_tokens or len(self.tokens) == sampling.max_new_tokens
        return Progress([token], [logprob], finished, kept, routes)


class BuiltinEngine:
    """A sampling engine in plain PyTorch, for a CPU or one GPU. It implements `Engine` and `LoraEngine`.

    It computes what prompts begin with only once, be that a system prompt or an episode's earlier turns. It starts
    without weights, and gets them in the first weight sync.

    Args:
        spec: The model and the generation options.
        slot: This worker's rank and device.

    Example:
        class LoggingEngine(BuiltinEngine):
            def add(self, request: Request) -> None:
                print(f"a prompt of {len(request.tokens)} tokens")
                super().add(request)
    """

    applies_adapter = True
    adapts_experts = True
    holds_4bit = True

    def __init__(self, spec: EngineSpec, slot: Slot) -> None:
        config = spec.recipe.config()
        self._device = slot.device
        assert spec.options.max_num_seqs
        self._capacity = spec.options.max_num_seqs
        dtype = compute_dtype(spec.precision, slot.device)
        if self.holds_4bit and spec.four_bit_formats:
            self._model = blank_four_bit_model(config, spec.four_bit_formats, dtype, slot.device)
        else:
            self._model = blank_model(config, dtype, slot.device)
        add_frozen_adapter(self._model, spec.adapter_ranks)
        self._weights = named_weights(self._model)
        for name in router_biases(self._model):  # some models create it in `dtype`, and rounding it changes the routes
            self._weights[name].data = self._weights[name].float()
        self._keeps_base = spec.has_a_fixed_base
        self._base_on_cpu: dict[str, Tensor] = {}  # the frozen base of a LoRA run, to restore after a sleep
        self._transform = LogitTransform.of(config)
        self._reports_kept = spec.reports_kept
        self._reports_routes = spec.reports_routes
        self._has_experts = bool(layers_with_experts(self._model))
        use_grouped_experts(self._model)
        use_routing(self._model)
        self._packed = can_pack(config)
        if self._packed:
            use_token_mixer(self._model)
        # A CPU's decoding step has so few numbers that calling a compiled kernel takes longer than it saves.
        use_fused_layers(
            self._model, compiled=spec.compiled and slot.device.type == "cuda", with_attention=self._packed
        )
        for layer in filter(is_plain, self._model.modules()):
            layer.forward = partial(plain_forward, layer)
        self._limits = CacheLimits(self._capacity, spec.has_later_turns)
        processor = spec.recipe.processor()
        self._vision = Vision(self._model, processor) if processor else None
        self._use_cuda_graphs = spec.options.cuda_graphs and can_be_graphed(self._model, slot.device)
        self._waiting: deque[Request] = deque()
        self._running: list[_Sequence] = []
        self.sleep()

    def add(self, request: Request) -> None:
        """Queue a request. It starts in the first step that has room for it.

        An episode's later turn goes first. Otherwise more episodes would begin than the cache has room for.
        """
        if self._decoder.continues_a_response(request.tokens):
            self._waiting.appendleft(request)
        else:
            self._waiting.append(request)

    @torch.inference_mode()
    def abort(self, ids: set[int]) -> None:
        """Drop these requests, whether they are waiting or running."""
        self._waiting = deque(request for request in self._waiting if request.id not in ids)
        with self._cleared_on_error():
            self._remove(ids)

    @torch.inference_mode()
    def step(self) -> dict[int, Progress]:
        """Sample one token for each running request, start waiting ones if there is room, and return the new tokens."""
        with self._cleared_on_error():
            return self._step()

    @contextmanager
    def _cleared_on_error(self) -> Iterator[None]:
        """Drop all requests if the block fails, as the caches may be half written. The driver sends them again."""
        try:
            yield
        except BaseException:
            self._waiting.clear()
            self._clear()
            raise

    def _step(self) -> dict[int, Progress]:
        hidden = []
        if self._running:
            hidden.append(self._decoder.advance([row.tokens[-1] for row in self._running]))
        room = self._capacity - len(self._running)
        admitted = [self._waiting.popleft() for _ in range(min(len(self._waiting), room))]
        if admitted:
            media = {token: item for request in admitted for token, item in request.media.items()}
            hidden.append(self._decoder.admit([tuple(request.tokens) for request in admitted], media))
            self._running += [_Sequence(request, Random(request.seed)) for request in admitted]
        if not hidden:
            return {}
        logits = self._transform(self._model.get_output_embeddings()(torch.cat(hidden)))
        new_tokens = self._sample_next_tokens(logits)
        finished = {request_id for request_id, progress in new_tokens.items() if progress.finished}
        if finished:
            self._remove(finished)
        return new_tokens

    def _sample_next_tokens(self, logits: Tensor) -> dict[int, Progress]:
        """Sample and append each running sequence's next token."""
        batches: dict[Sampling, list[int]] = {}
        for index, (row, row_logits) in enumerate(zip(self._running, logits, strict=True)):
            apply_penalties(row_logits, row.request, row.tokens)
            batches.setdefault(row.batch_key, []).append(index)
        routes = self._decoder.newest_routes()
        new_tokens = {}
        for sampling, indices in batches.items():
            rows = [self._running[index] for index in indices]
            batch_logits = logits if len(batches) == 1 else logits[indices]
            with_kept = self._reports_kept and sampling.traced and sampling.cuts_off
            drawn = sample(batch_logits, sampling, [row.random.random() for row in rows], with_kept)
            with_routes = (self._reports_routes and sampling.traced) or sampling.asks_for_routes
            for place, (index, row) in enumerate(zip(indices, rows, strict=True)):
                kept = drawn.kept[place : place + 1]
                own_routes = routes[index] if with_routes else None
                new_tokens[row.request.id] = row.append(drawn.tokens[place], drawn.logprobs[place], kept, own_routes)
        return new_tokens

    def _remove(self, ids: set[int]) -> None:
        """Drop these sequences. The last ones fill the gaps, so that few cache entries have to move."""
        staying = [index for index, row in enumerate(self._running) if row.request.id not in ids]
        last = iter(reversed(staying))
        order = [next(last) if self._running[index].request.id in ids else index for index in range(len(staying))]
        self._decoder.keep(order)
        self._running = [self._running[index] for index in order]

    def _clear(self) -> None:
        self._running = []
        if self._packed:
            self._decoder: Decoder = SharedDecoder(
                self._model,
                self._device,
                self._vision,
                self._limits,
                graphed=self._use_cuda_graphs,
                records_routes=self._has_experts,  # any request may ask for them
            )
        else:
            self._decoder = NativeDecoder(self._model, self._device)

    def clear_cache(self) -> None:
        """Forget what earlier requests have computed, unless some are still running."""
        if not self._running:
            self._clear()

    def begin_load(self) -> None:
        """Drop all requests and prepare for new weights. A LoRA run's base comes back from the CPU if it was asleep."""
        self._waiting.clear()
        self._clear()
        if not self._keeps_base:
            self.sleep()
        for name, tensor in self._base_on_cpu.items():
            if not self._weights[name].numel():
                self._weights[name].data = tensor.to(self._device)

    def load(self, weights: dict[str, Tensor]) -> None:
        """Take some full tensors, by their names in transformers."""
        for name, tensor in weights.items():
            self._weights[name].data = tensor.to(self._weights[name])
            if self._keeps_base:
                self._base_on_cpu[name] = self._weights[name].data.cpu()

    def borrow(self, weights: dict[str, Tensor]) -> None:
        """Take some of the trainer's own tensors. They cost no memory, so no copy is kept for after a sleep."""
        self._keeps_base = False
        self.load(weights)

    def load_adapter(self, adapter: dict[str, Factors]) -> None:
        """Replace the LoRA factors of each layer."""
        for layer, factors in adapter.items():
            for name, factor in zip(factor_names(layer), factors, strict=True):
                self._weights[name].data = factor.to(self._weights[name], copy=True)

    def finish_load(self, version: int) -> None:
        """Do nothing: `begin_load` has dropped all that the old weights had computed."""

    def weights(self) -> dict[str, Tensor]:
        """Return the tensors that it samples with, by their names in transformers."""
        return dict(self._weights)

    def sleep(self) -> None:
        """Drop all requests, and free the weights and the cache."""
        self._waiting.clear()
        self._clear()
        for weight in self._weights.values():
            weight.data = weight.new_empty(0)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
