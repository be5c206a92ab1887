"""What the backends' adapters have in common. Their modules have the same names, so one switch serves all."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from nemo_rl.models.lora import add_rows


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Run the model as it was at the start: without the trained adapter, and with any frozen one."""
    switched = [vars(module) for module in model.modules() if hasattr(module, "_disable_adapters")]
    for module in switched:
        module["_disable_adapters"] = True
    try:
        yield
    finally:
        for module in switched:
            module["_disable_adapters"] = False


@contextmanager
def dropping_out(model: nn.Module, device: torch.device, seed: int) -> Iterator[None]:
    dropouts = nn.ModuleList(module for name, module in model.named_modules() if name.endswith(".lora_dropout")).train()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield
    finally:
        dropouts.eval()


class Rows(nn.Module):
    """A trained change to some rows of a frozen matrix, of which this rank has those from `first_token` on."""

    def __init__(self, tokens: tuple[int, ...], first_token: int, weight: Tensor) -> None:
        super().__init__()
        self._tokens, self._first_token = tokens, first_token
        self._disable_adapters = False
        self.change = nn.Parameter(weight.new_zeros(len(tokens), weight.shape[1]))

    def attach(self, layer: nn.Module) -> None:
        parametrize.register_parametrization(layer, "weight", self, unsafe=True)

    def forward(self, weight: Tensor) -> Tensor:
        return weight if self._disable_adapters else add_rows(weight, self._first_token, self._tokens, self.change)
