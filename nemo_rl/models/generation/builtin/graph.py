"""A decoding step as a CUDA graph: one launch in place of some thousands, which take longer than their work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_rl.models.generation.builtin.shared_cache import StepShape


def can_be_graphed(model: Any, device: torch.device) -> bool:
    """Not if the model's code looks at its tensors' values, as it does to choose experts or stretch positions."""
    rotations = str([getattr(module, "rope_type", "") for module in model.modules()])
    has_experts = any(".experts." in name for name, _ in model.named_parameters())
    decides = has_experts or "dynamic" in rotations or "longrope" in rotations
    return device.type == "cuda" and model._can_compile_fullgraph and not decides


class GraphedStep:
    """Holds the graph of the latest shape alone, since a step of another may move the caches.

    The first step of a shape runs as usual, which grows the caches and loads the kernels. The second is captured.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.forget()

    def forget(self) -> None:
        self._shape: StepShape | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Callable[[StepShape, Tensor], Tensor], shape: StepShape, table: Tensor) -> Tensor:
        """The result is good until the next call."""
        if shape != self._shape:
            self._shape, self._graph, self._table = shape, None, table.to(self._device)
            return step(shape, self._table)
        self._table.copy_(table)
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            # Other threads may use the GPU meanwhile, for instance to read its memory.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._result = step(shape, self._table)
            self._graph = graph
        self._graph.replay()
        return self._result
