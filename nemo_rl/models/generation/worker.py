"""The worker that runs one rank of an engine replica, with the logic that all engines share."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.distributed.buckets import Bucket
from nemo_rl.distributed.channels import Channel, Direct
from nemo_rl.distributed.cuda_allocator import disable_expandable_segments
from nemo_rl.distributed.slot import Slot
from nemo_rl.errors import RunError
from nemo_rl.models.generation.adapter import ReceivedAdapter
from nemo_rl.models.generation.four_bit_base import ReceivedBase
from nemo_rl.models.generation.interface import Engine, EngineSpec, LoraEngine, Progress, Request
from nemo_rl.models.generation.report import Report
from nemo_rl.models.generation.weight_check import WeightCheck, WeightDifferences
from nemo_rl.models.huggingface import is_tied
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.weights import download_model

if TYPE_CHECKING:
    from nemo_rl.models.generation.builtin.engine import BuiltinEngine

_BUILTIN_STEPS_PER_CALL = 16


class EngineWorker:
    """Drives an `Engine`, and checks that each weight sync delivers every tensor.

    The driver calls its methods by name.
    """

    def __init__(self, slot: Slot, spec: EngineSpec) -> None:
        self._slot = slot
        self._spec = spec
        if spec.backend != "builtin":  # vLLM sleeps in this process, and SGLang takes its tensors by CUDA IPC
            disable_expandable_segments(slot.device)
        # A Hub model's files may turn out to be untied. The trainer follows them, so the engine must see them too.
        if is_tied(spec.recipe.config()):
            download_model(spec.recipe.name, spec.recipe.key)
        self._engine = _build_engine(spec, slot)
        self._channel: Channel = Direct(slot)
        self._adapter = ReceivedAdapter(spec) if spec.adapter_ranks else None
        self._applies_adapter: bool = getattr(self._engine, "applies_adapter", False)
        self._merged_layers = _layers_to_merge(spec, self._engine)
        self._dtype = getattr(self._engine, "dtype", compute_dtype(spec.precision, slot.device))
        self._is_borrowing = False
        self._base = ReceivedBase(spec, self._dtype)
        self._missing: set[str] = set()  # the tensors that the current sync has yet to deliver
        self._open: set[int] = set()  # the ids of unfinished requests
        self._unreported: dict[int, Report] = {}  # by request id
        self._watched: set[int] = set()  # the requests whose tokens the driver reads as they come
        self._streamed: set[int] = set()  # those of them for whose every token someone waits
        self._version: int | None = None  # of the weights, or None without a complete set
        self._check: WeightCheck | None = None  # which the next sync completes
        self._differences = WeightDifferences([], 0)

    def open_channel(self, make: Callable[[Slot], Channel]) -> None:
        """Open this rank's end of the weight-sync channel."""
        self._channel = make(self._slot)

    def advance(self, requests: Sequence[Request], abandoned: set[int], seconds: float) -> dict[int, Report]:
        """Abort the abandoned requests, add the new ones, sample for about `seconds`, and return what is to report.

        A request's tokens are held back until it has finished, unless it has stop strings or is streamed. The driver
        would otherwise handle every response of the cluster once for each few tokens.
        """
        if self._version is None:
            raise RunError("the engine was asked to sample before it had a whole set of weights")
        self._abort(abandoned)
        for request in requests:
            self._open.add(request.id)
            self._unreported[request.id] = Report()
            if request.sampling.stop_strings or request.sampling.streamed:
                self._watched.add(request.id)
            if request.sampling.streamed:
                self._streamed.add(request.id)
            self._engine.add(replace(request, tokens=tuple(request.tokens)))
        advanced: dict[int, Report] = {}
        deadline = time.monotonic() + seconds
        for steps in count(1):
            was_open = len(self._open)
            advanced |= self._note(self._engine.step())
            # Count steps instead of seconds, so that its batches are the same in every run.
            if self._spec.backend == "builtin":
                if steps == _BUILTIN_STEPS_PER_CALL or len(self._open) < was_open:
                    break
                if not self._streamed.isdisjoint(advanced):
                    break
            elif self._as_rank_0_decides(not self._open or time.monotonic() >= deadline):
                break
        due = {key: report.pack() for key, report in advanced.items() if report.finished or key in self._watched}
        self._unreported |= {key: Report() for key in due}
        self._forget({key for key, report in due.items() if report.finished})
        return due if self._slot.rank == 0 else {}

    def interrupt(self) -> dict[int, Report]:
        """Drop every request, and return the tokens that were not reported yet."""
        unreported = self._abort(set(self._unreported))
        return {key: report.pack() for key, report in unreported.items()} if self._slot.rank == 0 else {}

    def begin_load(self, with_base: bool) -> None:
        """Start a weight sync. Without `with_base`, it carries only the adapter."""
        self._abort(set(self._unreported))
        self._version = None
        self._missing = set(self._base.names) if with_base else set()
        if self._adapter:
            self._missing |= self._adapter.names
        self._engine.begin_load()

    def load(self, bucket: Bucket, ticket: object) -> None:
        """Receive one bucket, and pass its tensors to the engine."""
        self._pass_on(bucket.views(self._channel.receive(bucket, ticket)), self._engine.load)

    def borrow(self, weights: dict[str, Tensor]) -> None:
        """Give the built-in engine the own tensors of the trainer in this process."""
        self._is_borrowing = True
        self._pass_on(weights, cast("BuiltinEngine", self._engine).borrow)

    def _pass_on(self, weights: dict[str, Tensor], load: Callable[[dict[str, Tensor]], None]) -> None:
        unknown = weights.keys() - self._missing
        if unknown:
            raise RunError(f"the weight sync sent tensors that the engine does not need: {', '.join(sorted(unknown))}")
        self._missing -= weights.keys()
        if self._adapter:
            weights = self._adapter.keep_own(weights)
            if not weights:
                return
            self._check_received(self._adapter.names)
        if getattr(self._engine, "holds_4bit", False):
            self._load_base(weights, load)
        else:
            for dequantized in self._base.dequantized(weights):
                self._load_base(dequantized, load)

    def _load_base(self, weights: dict[str, Tensor], load: Callable[[dict[str, Tensor]], None]) -> None:
        if self._adapter:
            weights = self._adapter.merged_into(weights, self._dtype, self._merged_layers)
        if self._check:
            self._check.note_sent(weights)
        load(weights)

    def finish_load(self, version: int) -> bool:
        """End a weight sync. Return whether the engine keeps its base, so that the next sync needs only the adapter."""
        self._check_received(self._missing)
        if self._adapter:
            if self._applies_adapter:
                layers = [layer for layer in self._spec.adapter_ranks if layer not in self._merged_layers]
                cast(LoraEngine, self._engine).load_adapter(self._adapter.factors(layers))
            self._adapter.clear()
        if self._slot.device.type == "cuda":
            torch.cuda.empty_cache()  # the buckets' memory is needed for the engine's cache
        self._engine.finish_load(version)
        self._version = version
        if self._check:
            self._differences = self._check.finish()
            self._check = None
        return self._spec.has_a_fixed_base and not self._merged_layers and not self._is_borrowing

    def clear_cache(self) -> None:
        """Have an engine that can do so forget what it has computed."""
        if clear := getattr(self._engine, "clear_cache", None):
            clear()

    def begin_weight_check(self) -> bool:
        """Have the next sync compare its tensors with those that the engine holds now. Return whether it can."""
        self._check = WeightCheck(self._engine)
        return self._check.is_possible

    def weight_differences(self) -> WeightDifferences:
        """Return the result of the last check."""
        return self._differences

    def dtype(self) -> torch.dtype:
        """Return the type that the engine computes in."""
        return self._dtype

    def sleep(self) -> None:
        """Drop all requests and free the engine's memory, unless it is asleep already."""
        if self._version is not None:
            self._abort(set(self._unreported))
            self._version = None
            self._engine.sleep()

    def _check_received(self, names: set[str]) -> None:
        missed = names & self._missing
        if missed:
            raise RunError(f"the weight sync missed {', '.join(sorted(missed))}")

    def _note(self, new_tokens: dict[int, Progress]) -> dict[int, Report]:
        """Add an engine's progress to the requests' reports, and return those reports."""
        reports = {}
        for key, progress in new_tokens.items():
            if key not in self._unreported:  # an engine may still have had tokens of a request that was aborted
                continue
            reports[key] = self._unreported[key]
            reports[key].add(progress)
            if progress.finished:
                self._open.discard(key)
        return reports

    def _abort(self, ids: set[int]) -> dict[int, Report]:
        """Drop these requests, some of which may have ended, and return their tokens that were not reported."""
        if running := ids & self._open:
            self._note(self._engine.abort(running) or {})
            self._open -= ids
        return self._forget(ids)

    def _forget(self, ids: set[int]) -> dict[int, Report]:
        """Stop collecting the tokens of these requests, and return what has been collected."""
        self._watched -= ids
        self._streamed -= ids
        return {key: self._unreported.pop(key) for key in sorted(ids) if key in self._unreported}

    def _as_rank_0_decides(self, answer: bool) -> bool:
        """Return rank 0's answer on every rank. The ranks must take the same steps, but their clocks differ."""
        if self._slot.world_size == 1:
            return answer
        shared = torch.tensor(int(answer))
        dist.broadcast(shared, src=0)
        return bool(shared)


def _layers_to_merge(spec: EngineSpec, engine: Engine) -> frozenset[str]:
    """Return the adapted layers whose factors the engine cannot apply itself."""
    if not getattr(engine, "applies_adapter", False):
        return frozenset(spec.adapter_ranks)
    if not getattr(engine, "adapts_experts", False):
        return spec.adapted_experts
    return frozenset()


def _build_engine(spec: EngineSpec, slot: Slot) -> Engine:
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
