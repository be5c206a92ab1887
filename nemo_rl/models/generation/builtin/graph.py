"""Running a decoding step as a CUDA graph.

Without one, launching its thousands of kernels takes longer than they run.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_rl.models.generation.builtin.step_mixer import StepShape
from nemo_rl.upload import upload


def can_be_graphed(model: Any, device: torch.device) -> bool:
    """Return whether a CUDA graph can capture the model.

    It cannot if the model's control flow depends on tensor values, as it does with experts or dynamic RoPE.
    """
    rope_types = str([getattr(module, "rope_type", "") for module in model.modules()])
    has_experts = any(".experts." in name for name, _ in model.named_parameters())
    is_data_dependent = has_experts or "dynamic" in rope_types or "longrope" in rope_types
    return device.type == "cuda" and model._can_compile_fullgraph and not is_data_dependent


class GraphedStep:
    """Captures and replays a decoding step.

    The first step of a shape runs eagerly, which grows the caches and loads the kernels. The second is captured. Only
    the latest shape's graph is kept, because a step of another shape may reallocate the caches.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.forget()

    def forget(self) -> None:
        """Drop the graph, because the memory that it refers to has moved."""
        self._shape: StepShape | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Callable[[StepShape, Tensor], Tensor], shape: StepShape, table: Tensor) -> Tensor:
        """Run `step` on the inputs in `table`. The next call overwrites the result."""
        if shape != self._shape:
            self._table = upload(table, self._device)
            self._shape = shape
            self._graph = None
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
