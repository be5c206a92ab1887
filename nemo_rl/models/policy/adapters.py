"""LoRA helpers that both backends share. They work on either because both name their adapter modules alike."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from nemo_rl.models.lora import add_rows


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Turn the trained adapter off within the block, which gives the initial model. A frozen adapter stays on."""
    switched = [vars(module) for module in model.modules() if hasattr(module, "_disable_adapters")]
    for module in switched:
        module["_disable_adapters"] = True
    try:
        yield
    finally:
        for module in switched:
            module["_disable_adapters"] = False


@contextmanager
def lora_dropout_on(model: nn.Module, device: torch.device, seed: int) -> Iterator[None]:
    """Turn LoRA dropout on within the block, with its own seed, and restore the random state afterwards."""
    dropouts = nn.ModuleList(module for name, module in model.named_modules() if name.endswith(".lora_dropout"))
    dropouts.train()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield
    finally:
        dropouts.eval()


class TokenRowDeltas(nn.Module):
    """A trainable delta on some tokens' rows of a frozen embedding or output matrix.

    This lets a LoRA run learn new tokens. Under tensor parallelism, this rank's rows start at `first_token`.
    """

    def __init__(self, tokens: tuple[int, ...], first_token: int, weight: Tensor) -> None:
        super().__init__()
        self._tokens = tokens
        self._first_token = first_token
        self._disable_adapters = False
        self.change = nn.Parameter(weight.new_zeros(len(tokens), weight.shape[1]))

    def attach(self, layer: nn.Module) -> None:
        """Make `layer.weight` include the delta."""
        parametrize.register_parametrization(layer, "weight", self, unsafe=True)

    def forward(self, weight: Tensor) -> Tensor:
        if self._disable_adapters:
            return weight
        return add_rows(weight, self._first_token, self._tokens, self.change)
