"""Recording which experts each token goes to, and making another pass send it to the same ones.

A router's choice is discrete, so a rounding error can send a token to another expert in the trainer than it went to in
the engine. Replaying the engine's choices removes that difference (Ma et al. 2025). Only the choice is replaced: the
experts' weights still come from the trainer's own router, which so gets its gradient.

Routers score their experts in many ways, but they end in a `topk` over those scores. That call is what we intercept.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nemo_rl.models.huggingface import decoder_layers


class Routing(Protocol):
    """What happens to the routers' choices in one forward pass."""

    def choose(self, layer: int, own_choice: Tensor) -> Tensor:
        """Return the experts to use, as [tokens, experts per token]. `layer` counts only the layers with experts."""


class RouteRecorder:
    """A `Routing` that keeps the routers' own choices."""

    def __init__(self) -> None:
        self._choices: list[Tensor] = []

    def choose(self, layer: int, own_choice: Tensor) -> Tensor:
        self._choices.append(own_choice)
        return own_choice

    def routes(self) -> Tensor | None:
        """Return the choices as [tokens, layers, experts per token] on the CPU, or None if no router made any."""
        return torch.stack(self._choices, dim=1).to("cpu", torch.int16) if self._choices else None


class RouteReplay:
    """A `Routing` that imposes recorded choices.

    Args:
        routes: This rank's tokens' entries of a batch's column `routes`.
        sequence_rank: Under sequence parallelism, which share of those tokens this rank's routers see.

    Attributes:
        counts: How many of the replayed choices the routers would have made otherwise, and how many there were.
    """

    def __init__(self, routes: Tensor, sequence_rank: int = 0) -> None:
        self._routes = routes
        self._sequence_rank = sequence_rank
        self._counted: set[int] = set()  # gradient checkpointing runs a layer twice
        self.counts = torch.zeros(2, dtype=torch.int64, device=routes.device)

    def choose(self, layer: int, own_choice: Tensor) -> Tensor:
        recorded = self._routes[:, layer].long() - 1
        if len(recorded) > len(own_choice):
            recorded = recorded.split(len(own_choice))[self._sequence_rank]
        is_known = recorded[:, :1] >= 0
        if layer not in self._counted:
            self._counted.add(layer)
            differs = (recorded.sort().values != own_choice.sort().values).any(1, keepdim=True)
            self.counts += torch.stack([(differs & is_known).sum(), is_known.sum()])
        return torch.where(is_known, recorded, own_choice)


def layers_with_experts(model: Any) -> dict[int, Any]:
    """Return the module that holds the router and the experts, by the index of each decoder layer that has one."""
    blocks = {}
    for index, layer in enumerate(decoder_layers(model)):
        for module in layer.modules():
            if any(weight.dim() == 3 for weight in getattr(module, "experts", nn.Identity()).parameters()):
                blocks[index] = module
    return blocks


def use_routing(model: Any) -> None:
    """Let every later call of the model pass a `Routing` as `routing`. Its experts must have their full shapes."""
    layers = decoder_layers(model)
    for number, (index, block) in enumerate(layers_with_experts(model).items()):
        hook = _TopKHook(number, num_experts=len(block.experts.down_proj))
        owner, method = _routing_method(block)
        setattr(owner, method, partial(hook.run_router, getattr(owner, method)))
        layers[index].forward = partial(hook.run_layer, layers[index].forward)


def _routing_method(block: nn.Module) -> tuple[nn.Module, str]:
    """Return the smallest piece of a block that holds its `topk`, because intercepting slows every other call."""
    if hasattr(block, "route_tokens_to_experts"):
        return block, "route_tokens_to_experts"
    routers = (child for child in block.children() if type(child).__name__.endswith("Router"))
    return next(routers, block), "forward"


class _TopKHook(TorchFunctionMode):
    """Passes the result of one router's `topk` through the `Routing` of the current forward pass."""

    def __init__(self, layer: int, num_experts: int) -> None:
        super().__init__()
        self._layer = layer
        self._num_experts = num_experts
        self._routing: Routing | None = None
        self._unmasked: dict[Tensor, Tensor] = {}  # the scores before a `masked_fill`, by its result

    def run_layer(self, forward: Callable[..., Any], *args: Any, routing: Routing | None = None, **kwargs: Any) -> Any:
        # It comes as an argument, so that gradient checkpointing gives the same one to its second pass.
        self._routing = routing
        try:
            return forward(*args, **kwargs)
        finally:
            self._routing = None
            self._unmasked.clear()

    def run_router(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._routing is None:
            return forward(*args, **kwargs)
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.masked_fill, Tensor.masked_fill):
            self._unmasked[result] = args[0]
        if func not in (torch.topk, Tensor.topk) or self._routing is None:
            return result
        scores = args[0]
        if scores.shape[1:] != (self._num_experts,):  # a choice among groups of experts, or within one
            return result
        chosen = self._routing.choose(self._layer, result.indices)
        self._routing = None  # a router chooses once
        # DeepSeek-V2 zeroes the scores outside the groups that it prefers, and a replayed expert may be among those.
        scores = self._unmasked.get(scores, scores)
        return torch.return_types.topk((scores.gather(1, chosen), chosen))
