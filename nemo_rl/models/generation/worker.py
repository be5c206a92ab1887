"""One rank of one engine replica, with what all engines share."""

from collections.abc import Callable, Sequence

import torch

from nemo_rl.distributed.buckets import Bucket
from nemo_rl.distributed.channels import Channel, Direct
from nemo_rl.distributed.cuda_allocator import disable_expandable_segments
from nemo_rl.distributed.slot import Slot
from nemo_rl.errors import RunError
from nemo_rl.models.generation.interface import Engine, EngineSpec, Progress, Request
from nemo_rl.models.generation.merging import Merger
from nemo_rl.models.huggingface import blank_model, named_weights
from nemo_rl.models.recipe import Recipe

_STEPS_PER_CALL = 16  # how long a new request, a cancellation or new weights can wait


class EngineWorker:
    def __init__(self, slot: Slot, spec: EngineSpec) -> None:
        self._slot, self._spec = slot, spec
        if spec.backend != "builtin":  # vLLM sleeps in this process, and SGLang takes its tensors by CUDA IPC
            disable_expandable_segments(slot.device)
        self._engine = _build(spec, slot)
        self._channel: Channel = Direct(slot)
        self._merger: Merger | None = None
        self._plain = set(named_weights(blank_model(spec.recipe.config(), torch.float32, "meta")))
        self._missing: set[str] = set()
        self._open: set[int] = set()
        self._version: int | None = None

    def open_channel(self, make: Callable[[Slot], Channel]) -> None:
        self._channel = make(self._slot)

    def expect(self, adapter: Recipe | None) -> None:
        """From now on a sync carries this recipe's adapter, or else the whole model."""
        self._merger = Merger(adapter, self._spec, self._slot.device) if adapter else None

    def advance(self, requests: Sequence[Request], abandoned: set[int]) -> dict[int, Progress]:
        """Drop and take in requests, then work until some finish or a few steps have passed."""
        if self._version is None:
            raise RunError("the engine was asked to sample before it had a whole set of weights")
        self._abort(abandoned & self._open)
        for request in requests:
            self._open.add(request.id)
            self._engine.add(request)
        gained: dict[int, Progress] = {}
        for _ in range(_STEPS_PER_CALL):
            for key, new in self._engine.step().items():
                old = gained.get(key, Progress([], [], False))
                gained[key] = Progress(old.tokens + new.tokens, old.logprobs + new.logprobs, new.finished)
            if any(progress.finished for progress in gained.values()):
                break
        self._open -= {key for key, progress in gained.items() if progress.finished}
        return gained if self._slot.rank == 0 else {}

    def begin_load(self) -> None:
        self._abort(set(self._open))
        self._version, self._missing = None, set(self._merger.shapes if self._merger else self._plain)
        self._engine.begin_load()

    def load(self, bucket: Bucket, ticket: object) -> None:
        weights = bucket.views(self._channel.receive(bucket, ticket))
        if unknown := weights.keys() - self._missing:
            raise RunError(f"the weight sync sent tensors that the engine does not need: {', '.join(sorted(unknown))}")
        self._missing -= weights.keys()
        if self._merger:
            self._merger.take(weights)
        else:
            self._engine.load(weights)

    def finish_load(self, version: int) -> None:
        if self._missing:
            raise RunError(f"the weight sync missed {', '.join(sorted(self._missing))}")
        if self._merger:
            self._merger.merge_into(self._engine)
        if self._slot.device.type == "cuda":
            torch.cuda.empty_cache()  # the buckets' memory is needed for the engine's cache
        self._engine.finish_load(version)
        self._version = version

    def sleep(self) -> None:
        if self._version is not None:
            self._abort(set(self._open))
            self._version = None
            self._engine.sleep()

    def _abort(self, ids: set[int]) -> None:
        if ids:
            self._engine.abort(ids)
            self._open -= ids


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
