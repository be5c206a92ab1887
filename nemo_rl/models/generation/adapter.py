"""Receiving the policy's LoRA adapter in a weight sync, and applying or merging it for an engine."""

from collections.abc import Iterable

import torch
from torch import Tensor

from nemo_rl.checkpoint.shards import LazyTensor, Weights, box_at
from nemo_rl.models import frozen_adapter
from nemo_rl.models.adapted_layers import BaseWeight
from nemo_rl.models.generation.interface import EngineSpec, Factors
from nemo_rl.models.huggingface import skeleton
from nemo_rl.models.lora import Lora
from nemo_rl.models.weights import frozen_ranks
from nemo_rl.seeds import derive_seed


class ReceivedAdapter:
    """Collects the tensors of the trained and the frozen adapter, which a sync sends before all others."""

    def __init__(self, spec: EngineSpec) -> None:
        self._model = skeleton(spec.recipe.config())
        self._lora = Lora(spec.recipe, self._model) if spec.recipe.lora.rank else None
        self._tensors: Weights = {}
        self.names = set(frozen_adapter.factor_shapes(self._model, frozen_ranks(spec.recipe)))
        if self._lora:
            self.names.update(self._lora.shapes)

    def keep_own(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Store the adapter's tensors among these, and return the rest."""
        self._tensors |= {name: LazyTensor.of(tensor) for name, tensor in weights.items() if name in self.names}
        return {name: tensor for name, tensor in weights.items() if name not in self.names}

    def clear(self) -> None:
        self._tensors = {}

    def factors(self, layers: Iterable[str]) -> dict[str, Factors]:
        """Return one pair of factors for each of these layers, which combines the trained and the frozen adapter."""
        weights = self._together_with({})
        pairs = {layer: frozen_adapter.factor_names(layer) for layer in layers}
        return {layer: Factors(weights[a].whole(), weights[b].whole()) for layer, (a, b) in pairs.items()}

    def merged_into(self, base: dict[str, Tensor], dtype: torch.dtype, layers: Iterable[str]) -> dict[str, Tensor]:
        """Return these weights with the factors of `layers` merged in, for an engine that computes in `dtype`.

        The embeddings also get the adapter's changes to the rows of new tokens.
        """
        weights = self._together_with(base)
        merged = frozen_adapter.merged(weights, self._model)
        to_merge = {BaseWeight.of(self._model, layer).name for layer in layers}
        result = {}
        for name, tensor in base.items():
            if name in to_merge:
                result[name] = _rounded(name, merged[name], dtype, tensor.device)
            elif name in weights:
                result[name] = weights[name].whole().to(tensor.dtype)
            else:  # the codes or scales of a 4-bit layer
                result[name] = tensor
        return result

    def _together_with(self, base: dict[str, Tensor]) -> Weights:
        weights = self._tensors | {name: LazyTensor.of(tensor) for name, tensor in base.items()}
        return self._lora.freeze(weights) if self._lora else weights


def _rounded(name: str, weight: LazyTensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Round a merged weight. Experts go one at a time, because rounding makes several copies in fp32."""
    if len(weight.shape) == 2:
        return round_stochastically(weight.whole(), dtype, derive_seed(0, "merge", name))
    result = torch.empty(weight.shape, dtype=dtype, device=device)
    for expert in range(len(result)):
        box = box_at([expert, 0, 0], [1, *weight.shape[1:]])
        result[box] = round_stochastically(weight.read(box), dtype, derive_seed(0, "merge", name, expert))
    return result


def round_stochastically(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round each number up or down at random, with probabilities that keep its expected value.

    Rounding to the nearest would erase every change of less than half a step. The seed makes all ranks and replicas
    round alike.
    """
    nearest = exact.to(dtype)
    if dtype == exact.dtype:
        return nearest
    error = exact - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    generator = torch.Generator(exact.device).manual_seed(seed)
    draws = torch.rand(exact.shape, generator=generator, device=exact.device)
    return torch.where(draws * (other.float() - nearest).abs() < error.abs(), other, nearest)
