"""LoRA on Megatron's layers. As in peft, each matrix that a layer fuses has its own pair of factors."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel as parallel
from torch import Tensor, nn

from nemo_rl.checkpoint.shards import Block
from nemo_rl.models.families.family import ModuleSource
from nemo_rl.models.fused.linear import add_product
from nemo_rl.models.lora import Lora, rows_of
from nemo_rl.models.policy.adapters import TokenRowDeltas
from nemo_rl.models.policy.collectives import rank, span
from nemo_rl.models.policy.megatron.names import NameMap

_KINDS = ("frozen_lora", "lora")


def adapt(model: Any, lora: Lora | None, names: NameMap) -> dict[Tensor, list[Block]]:
    """Add the trained and the frozen adapter to the model, and return where their tensors lie in a checkpoint's."""
    blocks: dict[Tensor, list[Block]] = {}
    shapes = names.shapes | (lora.shapes if lora else {})
    for path, layer in list(model.named_modules()):
        source = names.source(path)
        if not source:
            continue
        if any(f"{module}.{kind}_A.weight" in shapes for module in source.modules for kind in _KINDS):
            layer.adapter = _Adapter(source, shapes, lora, names, layer.weight, model.config.sequence_parallel)
            layer.forward = partial(layer.adapter, layer)
            blocks |= layer.adapter.blocks
        elif lora and rows_of(source.modules[0]) in lora.shapes and layer.weight is not None:
            name = rows_of(source.modules[0])
            rows = TokenRowDeltas(lora.tokens, rank(names.tensor) * len(layer.weight), layer.weight)
            vars(rows.change).update(
                sum_gradients_across_tp_domain=True,
                # Tied copies on two stages get a bucket of their own, so that the optimizer shards them alike.
                shared_embedding=getattr(layer.weight, "shared_embedding", False),
            )
            blocks[rows.change] = Block.whole(name, lora.shapes[name])
            rows.attach(layer)
    return blocks


class _Adapter(nn.Module):
    """Replaces a Megatron linear layer's forward pass, so that the output with LoRA is rounded only once.

    `adapted_linear.py` explains why that matters.
    """

    def __init__(
        self,
        source: ModuleSource,
        shapes: dict[str, tuple[int, ...]],
        lora: Lora | None,
        names: NameMap,
        like: Tensor,
        is_sequence_parallel: bool,
    ) -> None:
        super().__init__()
        self._dim = source.dim  # 0 if the ranks split the outputs, 1 if they split the inputs, and None if neither
        self._group = names.tensor
        self._sequence_parallel = is_sequence_parallel
        self._scaling = lora.scaling if lora else 1.0
        self._disable_adapters = False
        self.lora_dropout = nn.Dropout(lora.options.dropout if lora else 0).eval()
        self.factors = nn.ParameterDict()
        self.blocks: dict[Tensor, list[Block]] = {}
        self._widths = []
        pieces = list(names.fused_rows(source)) if self._dim == 0 else []
        for index, module in enumerate(source.modules):
            outputs, inputs = shapes[f"{module}.weight"]
            own_inputs = [span(inputs, self._group if self._dim == 1 else None)]
            own_outputs = [rows for owner, rows in pieces if owner == index] or [range(outputs)]
            self._widths.append(sum(map(len, own_outputs)))
            for kind in _KINDS:
                if f"{module}.{kind}_A.weight" not in shapes:
                    continue
                for letter, dim, spans in (("A", 1, own_inputs), ("B", 0, own_outputs)):
                    name = f"{module}.{kind}_{letter}.weight"
                    own = Block.along(name, shapes[name], dim, spans)
                    self.factors[f"{kind}_{letter}{index}"] = self._make_factor(own, dim == self._dim, like)
        # For each piece of the fused matrix, in order, the index of its module and its number of rows.
        self._pieces = [(index, len(rows)) for index, rows in pieces] or [(0, self._widths[0])]

    def _make_factor(self, own: list[Block], is_split: bool, like: Tensor) -> nn.Parameter:
        factor = nn.Parameter(like.new_zeros([span.stop for span in own[-1].local]))
        # A factor that every rank holds whole may see only this rank's share of the inputs or of the tokens.
        has_partial_gradient = not is_split and (self._dim == 1 or self._sequence_parallel)
        vars(factor)["sum_gradients_across_tp_domain"] = has_partial_gradient
        self.blocks[factor] = own
        return factor

    def forward(self, layer: Any, hidden: Tensor) -> tuple[Tensor, None]:
        """Return the layer's output and, as Megatron expects, the bias that is left to add, which is None."""
        rows = self._gather(hidden).flatten(0, 1)
        changes = [self._change(index, hidden) for index in range(len(self._widths))]
        parts = [
            rows.new_zeros(len(rows), width) if change is None else change
            for change, width in zip(changes, self._widths, strict=True)
        ]
        change = self._fuse(parts)
        output = self._reduce(add_product(change, rows, layer.weight).unflatten(0, (-1, hidden.shape[1])))
        if layer.bias is not None and layer.bias.numel():  # Transformer Engine's layers have an empty one
            output = output + layer.bias
        return output, None

    def _fuse(self, parts: list[Tensor]) -> Tensor:
        """Arrange the columns of the modules' changes as the fused matrix has its rows."""
        pieces = [
            iter(part.split([length for owner, length in self._pieces if owner == index], dim=1))
            for index, part in enumerate(parts)
        ]
        return torch.cat([next(pieces[owner]) for owner, _ in self._pieces], dim=1)

    def _change(self, index: int, hidden: Tensor) -> Tensor | None:
        """Return what the adapters add to the output of one of the fused matrices, if anything."""
        change = None
        if f"frozen_lora_A{index}" in self.factors:
            low_rank = self._gather(F.linear(hidden, self.factors[f"frozen_lora_A{index}"]))
            change = add_product(change, low_rank.flatten(0, 1), self.factors[f"frozen_lora_B{index}"])
        if f"lora_A{index}" in self.factors and not self._disable_adapters:
            low_rank = self._gather(F.linear(self.lora_dropout(hidden), self.factors[f"lora_A{index}"]))
            change = add_product(change, low_rank.flatten(0, 1) * self._scaling, self.factors[f"lora_B{index}"])
        return change

    def _gather(self, hidden: Tensor) -> Tensor:
        """Communicate as Megatron does before a matrix whose outputs are split."""
        if self._dim != 0:
            return hidden
        if self._sequence_parallel:
            return parallel.gather_from_sequence_parallel_region(hidden, group=self._group)
        return parallel.copy_to_tensor_model_parallel_region(hidden, group=self._group)

    def _reduce(self, output: Tensor) -> Tensor:
        """Communicate as Megatron does after a matrix whose inputs are split."""
        if self._dim != 1:
            return output
        if self._sequence_parallel:
            return parallel.reduce_scatter_to_sequence_parallel_region(output, group=self._group)
        return parallel.reduce_from_tensor_model_parallel_region(output, group=self._group)
