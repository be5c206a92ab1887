"""The two kinds of layer that a LoRA adapter changes: a linear layer, and one projection of stacked experts.

A layer is named after the module that holds its factors. For the projection `gate_up_proj` of the experts at `PATH`,
that is `PATH.gate_up_proj_adapter`, and each of its factors has one more dimension in front, for the experts.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nemo_rl.models.adapted_linear import adapted_forward
from nemo_rl.models.experts.adapter import ExpertAdapter
from nemo_rl.models.experts.stacked import ADAPTER_SUFFIX, is_stacked_experts, projection_names, stacked_experts
from nemo_rl.models.four_bit.linear import FourBitLinear


class Factor(nn.Module):
    """Holds one of an adapter's two factors under the name that peft gives it."""

    def __init__(self, shape: tuple[int, ...], like: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(like.new_empty(shape), requires_grad=False)


class BaseWeight(NamedTuple):
    """The model's own weight that a layer's factors change."""

    name: str
    shape: tuple[int, ...]  # [outputs, inputs] or [experts, outputs, inputs], however it is stored
    is_transposed: bool  # whether it is stored with the inputs before the outputs

    @classmethod
    def of(cls, model: Any, layer: str) -> "BaseWeight":
        if is_expert_layer(model, layer):
            name = layer.removesuffix(ADAPTER_SUFFIX)
            is_transposed = model.get_submodule(layer.rpartition(".")[0]).is_transposed
        else:
            name = f"{layer}.weight"
            module = model.get_submodule(layer)
            if isinstance(module, FourBitLinear):
                return cls(name, (module.out_features, module.in_features), module.is_transposed)
            is_transposed = isinstance(module, Conv1D)
        weight = model.get_parameter(name)
        return cls(name, tuple(weight.mT.shape if is_transposed else weight.shape), is_transposed)

    def factor_shapes(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shapes of the factors A and B."""
        *experts, outputs, inputs = self.shape
        return (*experts, rank, inputs), (*experts, outputs, rank)


def expert_layers(model: Any) -> list[str]:
    """Return a layer's name for each projection of the model's stacked experts."""
    return [
        f"{path}.{projection}{ADAPTER_SUFFIX}"
        for path, experts in stacked_experts(model).items()
        for projection in projection_names(experts)
    ]


def is_expert_layer(model: Any, layer: str) -> bool:
    return layer.endswith(ADAPTER_SUFFIX) and is_stacked_experts(model.get_submodule(layer.rpartition(".")[0]))


def add_frozen_adapter(model: Any, ranks: Mapping[str, int]) -> None:
    """Give the named layers the factors `frozen_lora_A` and `frozen_lora_B`, with their values unset."""
    for layer, rank in ranks.items():
        _add_factors(model, layer, "frozen_lora", rank)


def add_trained_adapter(model: Any, layer: str, rank: int, scaling: float, dropout: float) -> None:
    """Give a layer the factors `lora_A` and `lora_B`, with their values unset."""
    module = _add_factors(model, layer, "lora", rank)
    module.lora_scaling = scaling
    module.lora_dropout = nn.Dropout(dropout).eval()
    module._disable_adapters = False  # peft's name for the switch


def _add_factors(model: Any, layer: str, name: str, rank: int) -> Any:
    """Add the modules `NAME_A` and `NAME_B` to a layer, make the forward pass use them, and return their parent."""
    if is_expert_layer(model, layer):
        path, _, child = layer.rpartition(".")
        if not hasattr(model.get_submodule(path), child):
            model.get_submodule(path).add_module(child, ExpertAdapter())
        module = model.get_submodule(layer)
    else:
        module = model.get_submodule(layer)
        module.forward = partial(adapted_forward, module)
    base = BaseWeight.of(model, layer)
    for letter, shape in zip("AB", base.factor_shapes(rank), strict=True):
        module.add_module(f"{name}_{letter}", Factor(shape, like=model.get_input_embeddings().weight))
    return module
