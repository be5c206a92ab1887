"""LoRA on Megatron's layers. Each of the matrices that a layer fuses has its own pair of factors, as in peft."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel as parallel
from torch import Tensor, nn

from nemo_rl.checkpoint.shards import Block, size_of
from nemo_rl.models.lora import Lora, rows_of
from nemo_rl.models.policy.adapters import Rows
from nemo_rl.models.policy.collectives import rank, span
from nemo_rl.models.policy.megatron.families import Source
from nemo_rl.models.policy.megatron.names import Names


def adapt(model: Any, lora: Lora, names: Names) -> dict[Tensor, list[Block]]:
    """Add the adapter's tensors, and return where they lie."""
    blocks: dict[Tensor, list[Block]] = {}
    for path, layer in list(model.named_modules()):
        source = names.source(path)
        if source and any(f"{module}.lora_A.weight" in lora.shapes for module in source.modules):
            layer.adapter = _Adapter(source, lora, names, layer.weight, model.config.sequence_parallel)
            layer.register_forward_hook(lambda layer, args, out: (layer.adapter(args[0], out[0]), *out[1:]))
            blocks |= layer.adapter.blocks
        elif source and (name := rows_of(source.modules[0])) in lora.shapes and layer.weight is not None:
            rows = Rows(lora.tokens, rank(names.tensor) * len(layer.weight), layer.weight)
            vars(rows.change).update(
                sum_gradients_across_tp_domain=True,
                # Tied copies on two stages get a bucket of their own, so that the optimizer shards them alike.
                shared_embedding=getattr(layer.weight, "shared_embedding", False),
            )
            blocks[rows.change] = Block.whole(name, lora.shapes[name])
            rows.attach(layer)
    return blocks


class _Adapter(nn.Module):
    def __init__(self, source: Source, lora: Lora, names: Names, like: Tensor, splits_sequence: bool) -> None:
        super().__init__()
        self._source, self._group, self._turns = source, names.tensor, names.groups(source)
        self._scaling, self._splits_sequence = lora.scaling, splits_sequence
        self._disable_adapters = False
        self.lora_dropout = nn.Dropout(lora.options.dropout).eval()
        self.factors = nn.ParameterDict()
        self.blocks: dict[Tensor, list[Block]] = {}
        self._widths = []
        for index, module in enumerate(source.modules):
            outputs = names.shapes[f"{module}.weight"][0]
            self._widths.append(outputs if source.dim else len(span(outputs, self._group)))
            for factor in "AB" if f"{module}.lora_A.weight" in lora.shapes else "":
                self._add(f"{factor}{index}", f"{module}.lora_{factor}.weight", lora, like)

    def _add(self, key: str, name: str, lora: Lora, like: Tensor) -> None:
        shape, dim = lora.shapes[name], self._source.dim or 0
        is_split = key[0] == "BA"[dim]
        own = Block.along(name, shape, dim, [span(shape[dim], self._group if is_split else None)])
        self.factors[key] = factor = nn.Parameter(like.new_zeros(size_of(own[0].local)))
        vars(factor)["sequence_parallel"] = self._splits_sequence and not is_split  # it sees only some tokens
        self.blocks[factor] = own

    def forward(self, hidden: Tensor, output: Tensor) -> Tensor:
        if self._disable_adapters:
            return output
        changes = [self._change(index, hidden, output) for index in range(len(self._widths))]
        return output + torch.cat([change.unflatten(-1, (self._turns, -1)) for change in changes], -1).flatten(-2)

    def _change(self, index: int, hidden: Tensor, output: Tensor) -> Tensor:
        if f"A{index}" not in self.factors:
            return output.new_zeros(*output.shape[:-1], self._widths[index])
        between = {
            (0, False): parallel.copy_to_tensor_model_parallel_region,
            (0, True): parallel.gather_from_sequence_parallel_region,
            (1, False): parallel.reduce_from_tensor_model_parallel_region,
            (1, True): parallel.reduce_scatter_to_sequence_parallel_region,
        }[self._source.dim or 0, self._splits_sequence]
        narrow = between(F.linear(self.lora_dropout(hidden), self.factors[f"A{index}"]), group=self._group)
        return F.linear(narrow * self._scaling, self.factors[f"B{index}"])
