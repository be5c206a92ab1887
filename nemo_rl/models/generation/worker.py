"""One engine replica, with the checks that all engines share."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nemo_rl.distributed.slot import Slot
from nemo_rl.errors import RunError
from nemo_rl.models.generation.interface import Completion, Engine, EngineSpec, Request
from nemo_rl.models.huggingface import blank_model, named_weights

_STEPS_PER_CALL = 16  # how long a new request or a cancellation can wait


class EngineWorker:
    def __init__(self, slot: Slot, spec: EngineSpec) -> None:
        self._engine = _build(spec, slot)
        self._names = set(named_weights(blank_model(spec.recipe.config(), torch.float32, "meta")))
        self._missing: set[str] = set()
        self._version: int | None = None

    def advance(self, requests: Sequence[Request], aborted: set[int]) -> dict[int, Completion]:
        """Take in and drop requests, then work until some finish or a few steps have passed."""
        if self._version is None:
            raise RunError("the engine was asked to sample before it had a whole set of weights")
        self._engine.abort(aborted)
        for request in requests:
            self._engine.add(request)
        for _ in range(_STEPS_PER_CALL):
            if finished := self._engine.step():
                return {key: replace(completion, version=self._version) for key, completion in finished.items()}
        return {}

    def begin_load(self) -> None:
        self._version, self._missing = None, set(self._names)
        self._engine.begin_load()

    def load(self, weights: dict[str, Tensor]) -> None:
        if unknown := weights.keys() - self._names:
            raise RunError(f"the weight sync sent tensors that the engine does not have: {', '.join(sorted(unknown))}")
        self._engine.load(weights)
        self._missing -= weights.keys()

    def finish_load(self, version: int) -> None:
        if self._missing:
            raise RunError(f"the weight sync missed {', '.join(sorted(self._missing))}")
        self._engine.finish_load()
        self._version = version

    def sleep(self) -> None:
        if self._version is not None:
            self._version = None
            self._engine.sleep()


def _build(spec: EngineSpec, slot: Slot) -> Engine:
    if spec.backend == "vllm":
        from nemo_rl.models.generation.vllm.engine import VllmEngine

        return VllmEngine(spec, slot)

    from nemo_rl.models.generation.builtin.engine import BuiltinEngine

    return BuiltinEngine(spec, slot)
