"""One rank of one engine replica, with what all engines share."""

import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import cast

import torch
import torch.distributed as dist

from nemo_rl.distributed.buckets import Bucket
from nemo_rl.distributed.channels import Channel, Direct
from nemo_rl.distributed.cuda_allocator import disable_expandable_segments
from nemo_rl.distributed.slot import Slot
from nemo_rl.errors import RunError
from nemo_rl.models.generation.adapter import ReceivedAdapter
from nemo_rl.models.generation.interface import Engine, EngineSpec, LoraEngine, Progress, Request
from nemo_rl.models.huggingface import blank_model, is_tied, named_weights
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.weights import download_model

# How long a new request, a finished one, a cancellation or new weights can wait.
_SECONDS_PER_CALL = 0.1
_BUILTIN_STEPS_PER_CALL = 16


class EngineWorker:
    def __init__(self, slot: Slot, spec: EngineSpec) -> None:
        self._slot, self._spec = slot, spec
        if spec.backend != "builtin":  # vLLM sleeps in this process, and SGLang takes its tensors by CUDA IPC
            disable_expandable_segments(slot.device)
        if is_tied(spec.recipe.config()):  # a Hub model's weights may show otherwise, and the trainer will follow them
            download_model(spec.recipe.name, spec.recipe.key)
        self._engine = _build(spec, slot)
        self._channel: Channel = Direct(slot)
        self._adapter = ReceivedAdapter(spec) if spec.adapter_ranks else None
        self._applies_adapter: bool = getattr(self._engine, "applies_adapter", False)
        self._dtype = getattr(self._engine, "dtype", compute_dtype(spec.precision, slot.device))
        self._base = set(named_weights(blank_model(spec.recipe.config(), torch.float32, "meta")))
        self._missing: set[str] = set()
        self._open: set[int] = set()
        self._version: int | None = None

    def open_channel(self, make: Callable[[Slot], Channel]) -> None:
        self._channel = make(self._slot)

    def advance(self, requests: Sequence[Request], abandoned: set[int]) -> dict[int, Progress]:
        """Drop and take in requests, sample for a moment, and return the new tokens."""
        if self._version is None:
            raise RunError("the engine was asked to sample before it had a whole set of weights")
        self._abort(abandoned & self._open)
        for request in requests:
            self._open.add(request.id)
            self._engine.add(request)
        gained: dict[int, Progress] = {}
        deadline = time.monotonic() + _SECONDS_PER_CALL
        for steps in count(1):
            was_open = len(self._open)
            for key, new in self._engine.step().items():
                gained[key] = gained[key].followed_by(new) if key in gained else new
                if new.finished:
                    self._open.discard(key)
            if self._spec.backend == "builtin":  # by no clock, so that its batches are the same in every run
                if steps == _BUILTIN_STEPS_PER_CALL or len(self._open) < was_open:
                    break
            elif self._as_rank_0_decides(not self._open or time.monotonic() >= deadline):
                break
        return gained if self._slot.rank == 0 else {}

    def interrupt(self) -> dict[int, Progress]:
        """Drop every request, and return the tokens that the engine had not reported yet."""
        unreported = self._abort(set(self._open))
        return unreported if self._slot.rank == 0 else {}

    def begin_load(self, with_base: bool) -> None:
        """Begin a sync. Unless `with_base`, it carries the adapter alone."""
        self._abort(set(self._open))
        self._version = None
        self._missing = set(self._base) if with_base else set()
        if self._adapter:
            self._missing |= self._adapter.names
        self._engine.begin_load()

    def load(self, bucket: Bucket, ticket: object) -> None:
        weights = bucket.views(self._channel.receive(bucket, ticket))
        if unknown := weights.keys() - self._missing:
            raise RunError(f"the weight sync sent tensors that the engine does not need: {', '.join(sorted(unknown))}")
        self._missing -= weights.keys()
        if self._adapter:
            weights = self._adapter.keep_own(weights)
            if not weights:
                return
            self._require(self._adapter.names)
            if self._applies_adapter:
                weights = self._adapter.with_new_rows(weights)
            else:
                weights = self._adapter.merged_into(weights, self._dtype)
        self._engine.load(weights)

    def finish_load(self, version: int) -> bool:
        """End a sync, and return whether the engine keeps its base, so that the next may carry the adapter alone."""
        self._require(self._missing)
        if self._adapter:
            if self._applies_adapter:
                cast(LoraEngine, self._engine).load_adapter(self._adapter.factors())
            self._adapter.clear()
        if self._slot.device.type == "cuda":
            torch.cuda.empty_cache()  # the buckets' memory is needed for the engine's cache
        self._engine.finish_load(version)
        self._version = version
        return self._applies_adapter and self._spec.has_a_fixed_base

    def sleep(self) -> None:
        if self._version is not None:
            self._abort(set(self._open))
            self._version = None
            self._engine.sleep()

    def _require(self, names: set[str]) -> None:
        if missed := names & self._missing:
            raise RunError(f"the weight sync missed {', '.join(sorted(missed))}")

    def _abort(self, ids: set[int]) -> dict[int, Progress]:
        if not ids:
            return {}
        unreported = self._engine.abort(ids)
        self._open -= ids
        return unreported or {}

    def _as_rank_0_decides(self, answer: bool) -> bool:
        """A replica's ranks must take the same steps, and each has a clock of its own."""
        if self._slot.world_size == 1:
            return answer
        shared = torch.tensor(int(answer))
        dist.broadcast(shared, src=0)
        return bool(shared)


def _build(spec: EngineSpec, slot: Slot) -> Engine:
    if spec.custom:
        return spec.custom(spec=spec, slot=slot)
    if spec.options.urls:
        from nemo_rl.models.generation.remote import connect

        return connect(spec, spec.options.urls[slot.replica])
    if spec.backend == "sglang":
        from nemo_rl.models.generation.sglang.engine import SglangEngine

        return SglangEngine(spec, slot)
    if spec.backend == "vllm":
        from nemo_rl.models.generation.vllm.engine import VllmEngine

        return VllmEngine(spec, slot)

    from nemo_rl.models.generation.builtin.engine import BuiltinEngine

    return BuiltinEngine(spec, slot)
