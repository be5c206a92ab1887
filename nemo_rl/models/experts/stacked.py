"""The forward pass of a layer's stacked experts, in place of transformers' own.

transformers stores all experts of a layer in one module, with one tensor of [experts, ...] for each projection. It
calls that module with the tokens, the experts that the router has chosen for each, and their weights.
"""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

ALIGNMENT = 8  # CUDA's grouped product needs rows of a multiple of 16 bytes
ADAPTER_SUFFIX = "_adapter"  # the child module `down_proj_adapter` holds the LoRA factors of `down_proj`
_IMPLEMENTATION = "nemo_rl"  # our name among transformers' implementations of experts


class RowsByExpert(NamedTuple):
    """Hidden states that are sorted by the expert that they go to."""

    rows: Tensor
    counts: Tensor  # for each expert


class Dispatch(Protocol):
    def __call__(self, inputs: RowsByExpert, run_own: Callable[[RowsByExpert], Tensor]) -> Tensor:
        """Return an output for each row, wherever its expert is. `run_own` runs the experts of this rank."""


def is_stacked_experts(module: nn.Module) -> bool:
    """Return whether this is such a module. transformers marks one with the layout of its tensors."""
    return hasattr(module, "is_concatenated") and hasattr(module, "down_proj")


def stacked_experts(model: nn.Module) -> dict[str, Any]:
    """Return the model's modules of stacked experts, by name."""
    return {name: module for name, module in model.named_modules() if is_stacked_experts(module)}


def projection_names(experts: Any) -> tuple[str, str]:
    """Return the names of the two weights of a module of stacked experts, in the order in which they are applied."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def output_norms(experts: nn.Module) -> list[nn.Module]:
    """Return the children with weights that apply to the experts' outputs. Expert parallelism does not split these."""
    children = (child for name, child in experts.named_children() if not name.endswith(ADAPTER_SUFFIX))
    return [child for child in children if list(child.parameters())]


def use_grouped_experts(model: nn.Module, dispatch: Dispatch | None = None, tensor_ranks: int = 1) -> None:
    """Make the model's stacked experts run as grouped matrix products.

    Args:
        model: A transformers model whose experts still have their full shapes.
        dispatch: Under expert parallelism, what takes each row to the rank of its expert and its output back.
        tensor_ranks: The number of tensor-parallel ranks whose outputs will be summed.
    """
    # Replacing `forward` itself would lose what a subclass does around it, such as a norm for each expert.
    ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)
    for experts in stacked_experts(model).values():
        run_own = partial(run_experts, experts, tensor_ranks)
        experts.run_rows = partial(dispatch, run_own=run_own) if dispatch else run_own
        experts.num_experts_of_all_ranks = len(experts.down_proj)
        experts.config = copy.copy(experts.config)  # other models may share it
        experts.config._experts_implementation_internal = _IMPLEMENTATION


def _forward(experts: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    hidden, chosen, weights = *args, *kwargs.values()  # models give these three different names
    tokens, per_token = chosen.shape
    chosen = chosen.flatten()
    order = chosen.argsort(stable=True)
    counts = chosen.new_zeros(experts.num_experts_of_all_ranks).index_add_(0, chosen, torch.ones_like(chosen))
    outputs = experts.run_rows(RowsByExpert(hidden.index_select(0, order // per_token), counts))
    if getattr(experts, "has_post_expert_norm", False):
        outputs = experts.post_expert_norm(outputs)
    by_token = outputs.index_select(0, order.argsort()).view(tokens, per_token, outputs.shape[1])
    return (by_token * weights[..., None]).sum(1).to(hidden.dtype)


def run_experts(experts: Any, tensor_ranks: int, inputs: RowsByExpert) -> Tensor:
    """Return each row's output from its expert, which must be one of those that this rank holds."""
    groups = ExpertGroups(inputs.counts, len(inputs.rows))
    up, down = projection_names(experts)
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    dtype = inputs.rows.dtype  # an adapted projection gives fp32
    units = activation(_project(experts, up, groups, inputs.rows)).to(dtype)
    return _project(experts, down, groups, units, bias_share=1 / tensor_ranks)


def _project(experts: Any, name: str, groups: "ExpertGroups", rows: Tensor, bias_share: float = 1.0) -> Tensor:
    weight = getattr(experts, name)
    outputs = groups.product(rows, weight, is_transposed=experts.is_transposed)
    if adapter := getattr(experts, name + ADAPTER_SUFFIX, None):
        outputs = adapter(groups, rows, outputs)
    if experts.has_bias:
        # In fp32, so that the gradient adds up all of an expert's rows before it is rounded.
        biases = getattr(experts, f"{name}_bias").float().index_select(0, groups.expert_of_row)
        outputs = outputs.add(biases, alpha=bias_share).to(outputs.dtype)
    return outputs


class ExpertGroups:
    """Multiplies rows that are sorted by expert, each with its own expert's matrix."""

    def __init__(self, counts: Tensor, total: int) -> None:
        self._counts = counts
        self._total = total

    @cached_property
    def expert_of_row(self) -> Tensor:
        return torch.repeat_interleave(self._counts, output_size=self._total)

    @cached_property
    def _host_counts(self) -> list[int]:
        return self._counts.tolist()

    def product(self, rows: Tensor, weight: Tensor, *, is_transposed: bool = False) -> Tensor:
        """`weight` is [experts, outputs, inputs], or with `is_transposed` [experts, inputs, outputs]."""
        if has_grouped_kernel(rows, weight):
            ends = self._counts.cumsum(0, dtype=torch.int32)
            return F.grouped_mm(rows, weight if is_transposed else weight.mT, offs=ends)
        pairs = zip(rows.split(self._host_counts), weight.unbind(), strict=True)
        # The first expert runs even without rows. That gives all of `weight` a gradient, which FSDP needs on each rank.
        used = [(own, matrix) for index, (own, matrix) in enumerate(pairs) if len(own) or index == 0]
        return torch.cat([own @ (matrix if is_transposed else matrix.T) for own, matrix in used])


def has_grouped_kernel(rows: Tensor, weight: Tensor) -> bool:
    """Return whether CUDA's grouped matrix product takes these. It needs bf16, and an Ampere or later GPU."""
    is_aligned = all(length % ALIGNMENT == 0 for length in weight.shape[1:])
    if not (rows.is_cuda and rows.dtype == torch.bfloat16 and len(rows) and is_aligned):
        return False
    return torch.cuda.get_device_capability(rows.device) >= (8, 0)
