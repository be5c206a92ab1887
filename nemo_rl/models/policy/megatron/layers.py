"""The small parts that we plug into Megatron's layers, and the inputs that they get."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from nemo_rl.models.experts.routing import Routing
from nemo_rl.models.mixing.interface import TokenMixer


@dataclass
class RowParams(PackedSeqParams):
    """Carries our inputs in the one argument that Megatron passes to attention and routers, also when it recomputes."""

    mixer: TokenMixer | None = None
    rotation: tuple[Tensor, ...] = ()  # cosines and sines
    routing: Routing | None = None


class LayerKit(NamedTuple):
    """The classes of norms and of parallel linear layers: either Transformer Engine's or Megatron's own."""

    norm: Callable[..., nn.Module]
    column: Callable[..., nn.Module]
    row: Callable[..., nn.Module]

    def split_outputs(self, config: Any, inputs: int, outputs: int) -> nn.Module:
        """Return a linear layer without a bias, whose outputs the tensor-parallel ranks split."""
        options = {"gather_output": False, "bias": False, "skip_bias_add": False, "is_expert": False}
        return self.column(inputs, outputs, config=config, init_method=config.init_method, **options)

    def split_inputs(self, config: Any, original: nn.Linear) -> nn.Module:
        """Return a linear layer like `original`, whose inputs the tensor-parallel ranks split."""
        options = {"input_is_parallel": True, "skip_bias_add": True, "is_expert": False}
        sizes = (original.in_features, original.out_features)
        return self.row(*sizes, config=config, init_method=config.init_method, bias=has_bias(original), **options)


def has_bias(layer: Any) -> bool:
    return layer.bias is not None


def placement(config: Any) -> dict[str, Any]:
    """Return the device and the dtype of a new parameter."""
    device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
    return {"device": device, "dtype": config.params_dtype}


class Norm(LlamaRMSNorm):
    """RMSNorm for runs without Transformer Engine, where Megatron's own norm refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps)
        self.to(**placement(config))
        self._is_zero_centred = config.layernorm_zero_centered_gamma
        self.weight.__dict__["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden_states: Tensor) -> Tensor:
        if not self._is_zero_centred:
            return super().forward(hidden_states)
        gain = 1 + self.weight.float()
        return F.rms_norm(hidden_states.float(), gain.shape, gain, self.variance_epsilon).to(hidden_states.dtype)


class ReplicatedLinear(nn.Module):
    """A linear layer that each tensor-parallel rank holds whole. Megatron has one only through Transformer Engine."""

    def __init__(self, config: Any, original: nn.Linear) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(original.weight.shape, **placement(config)))
        self.bias = nn.Parameter(self.weight.new_empty(original.out_features)) if has_bias(original) else None
        for parameter in self.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        """Return the output and, as Megatron's layers do, the bias that is left to add."""
        return F.linear(hidden, self.weight, self.bias), None
