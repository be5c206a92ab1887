"""The experts that we plug into Megatron's MoE layer where its own cannot hold a model's weights or an adapter."""

import copy
from typing import Any

import torch
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn

from nemo_rl.checkpoint.shards import Block
from nemo_rl.models.experts.stacked import RowsByExpert, run_experts
from nemo_rl.models.policy.collectives import span
from nemo_rl.models.policy.megatron.layers import ReplicatedLinear, placement
from nemo_rl.models.policy.megatron.names import NameMap, own_spans


class SharedExperts(SharedExpertMLP):
    """Megatron's shared experts, with any gate as a linear layer. Its own is a bare tensor, which LoRA cannot adapt."""

    def __init__(self, original_gate: nn.Linear | None, *, config: Any, **options: Any) -> None:
        super().__init__(config=config, **options)
        self.gate = ReplicatedLinear(config, original_gate) if original_gate else None

    def forward(self, hidden: Tensor) -> Tensor:
        output = super().forward(hidden)
        if self.gate is None:
            return output
        logits, _ = self.gate(hidden)
        return output * logits.sigmoid()


class StackedExperts(nn.Module):
    """This rank's part of transformers' stacked experts, which run as under DTensor, behind Megatron's dispatcher.

    Megatron's own experts refuse biases under tensor parallelism, and its grouped ones have no place for an adapter.

    Attributes:
        blocks: Where each parameter lies in the tensors of `original`, by their names within that module.
    """

    def __init__(self, original: Any, count: int, config: Any, *, pg_collection: Any, **unused: Any) -> None:
        super().__init__()
        self._tensor_ranks = pg_collection.expt_tp.size()
        self.own = copy.deepcopy(original)
        self.blocks: dict[Tensor, list[Block]] = {}
        for name, whole in original.named_parameters():
            dim = _dim_of_units(original, name)
            if dim is None:
                blocks = Block.whole(name, whole.shape)
            else:
                halves = 2 if name.startswith("gate_up_proj") and original.is_concatenated else 1
                spans = own_spans([whole.shape[dim] // halves] * halves, pg_collection.expt_tp)
                blocks = Block.along(name, whole.shape, dim, spans)
            blocks = [_of_experts(block, span(len(whole), pg_collection.ep)) for block in blocks]

            parameter = nn.Parameter(torch.empty([each.stop for each in blocks[-1].local], **placement(config)))
            vars(parameter).update(
                allreduce=config.expert_model_parallel_size == 1,  # otherwise DDP sums it over the experts' replicas
                sum_gradients_across_tp_domain=dim is None,
            )
            owner, _, attribute = name.rpartition(".")
            setattr(self.own.get_submodule(owner), attribute, parameter)
            self.blocks[parameter] = blocks

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """Return each row's weighted output, and no bias. The dispatcher sums the tensor-parallel ranks' outputs."""
        inputs = RowsByExpert(rows, counts.to(rows.device, non_blocking=True))
        outputs = run_experts(self.own, self._tensor_ranks, inputs)
        return (outputs * weights[:, None]).to(rows.dtype), None


def stacked_blocks(model: nn.Module, names: NameMap) -> dict[Tensor, list[Block]]:
    """Return where the parameters of a Megatron model's `StackedExperts` lie in a checkpoint's tensors."""
    blocks = {}
    for path, module in model.named_modules():
        if isinstance(module, StackedExperts):
            source = names.source(path)
            assert source, f"{path} is not in the table of its family"
            for parameter, own in module.blocks.items():
                blocks[parameter] = [block._replace(name=f"{source.modules[0]}.{block.name}") for block in own]
    return blocks


def _dim_of_units(experts: Any, name: str) -> int | None:
    """Return the dimension of a tensor that runs over an expert's units, which tensor parallelism splits, if any does.

    The units are the outputs of the first projection, and the inputs of the second.
    """
    is_first = not name.startswith("down_proj")
    if name.endswith(("_bias", "lora_B.weight")):
        return 1 if is_first else None
    if name.endswith("lora_A.weight"):
        return None if is_first else 2
    outputs, inputs = (2, 1) if experts.is_transposed else (1, 2)
    return outputs if is_first else inputs


def _of_experts(block: Block, experts: range) -> Block:
    """Narrow a block of a stacked tensor to the experts that this rank holds."""
    box = (slice(experts.start, experts.stop), *block.box[1:])
    return block._replace(box=box, local=(slice(0, len(experts)), *block.local[1:]))
