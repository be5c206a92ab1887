"""LoRA on Megatron's layers. As in peft, each matrix that a layer fuses has its own pair of factors."""

from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel as parallel
from torch import Tensor, nn

from nemo_rl.checkpoint.shards import Block, size_of
from nemo_rl.models.adapted_linear import add_product
from nemo_rl.models.families.family import ModuleSource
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
        self._dim = source.dim or 0  # 0 if the ranks split the outputs, and 1 if they split the inputs
        self._group = names.tensor
        self._interleaved_groups = names.groups(source)
        self._sequence_parallel = is_sequence_parallel
        self._scaling = lora.scaling if lora else 1.0
        self._disable_adapters = False
        self.lora_dropout = nn.Dropout(lora.options.dropout if lora else 0).eval()
        self.factors = nn.ParameterDict()
        self.blocks: dict[Tensor, list[Block]] = {}
        self._widths = []
        for index, module in enumerate(source.modules):
            outputs = shapes[f"{module}.weight"][0]
            self._widths.append(outputs if self._dim else len(span(outputs, self._group)))
            for kind, letter in product(_KINDS, "AB"):
                name = f"{module}.{kind}_{letter}.weight"
                if name in shapes:
                    self.factors[f"{kind}_{letter}{index}"] = self._make_factor(letter, name, shapes[name], like)

    def _make_factor(self, letter: str, name: str, shape: tuple[int, ...], like: Tensor) -> nn.Parameter:
        is_split = letter == "BA"[self._dim]  # B is split with the outputs, and A with the inputs
        own = Block.along(name, shape, self._dim, [span(shape[self._dim], self._group if is_split else None)])
        factor = nn.Parameter(like.new_zeros(size_of(own[0].local)))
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
        change = torch.cat([part.unflatten(-1, (self._interleaved_groups, -1)) for part in parts], -1).flatten(-2)
        output = self._reduce(add_product(change, rows, layer.weight).unflatten(0, (-1, hidden.shape[1])))
        if layer.bias is not None and layer.bias.numel():  # Transformer Engine's layers have an empty one
            output = output + layer.bias
        return output, None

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
        if self._dim == 1:
            return hidden
        if self._sequence_parallel:
            return parallel.gather_from_sequence_parallel_region(hidden, group=self._group)
        return parallel.copy_to_tensor_model_parallel_region(hidden, group=self._group)

    def _reduce(self, output: Tensor) -> Tensor:
        """Communicate as Megatron does after a matrix whose inputs are split."""
        if self._dim == 0:
            return output
        if self._sequence_parallel:
            return parallel.reduce_scatter_to_sequence_parallel_region(output, group=self._group)
        return parallel.reduce_from_tensor_model_parallel_region(output, group=self._group)
