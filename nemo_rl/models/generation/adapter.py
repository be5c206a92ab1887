"""Receiving the policy's LoRA adapter in a weight sync, and applying or merging it for an engine."""

import torch
from torch import Tensor

from nemo_rl.checkpoint.shards import LazyTensor, Weights
from nemo_rl.models import frozen_adapter
from nemo_rl.models.generation.interface import EngineSpec, Factors
from nemo_rl.models.huggingface import skeleton
from nemo_rl.models.lora import Lora
from nemo_rl.models.weights import frozen_ranks
from nemo_rl.seeds import derive_seed


class ReceivedAdapter:
    """Collects the tensors of the trained and the frozen adapter, which a sync sends before all others."""

    def __init__(self, spec: EngineSpec) -> None:
        self._layers = list(spec.adapter_ranks)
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

    def factors(self) -> dict[str, Factors]:
        """Return one pair of factors for each adapted layer, which combines the trained and the frozen adapter."""
        weights = self._together_with({})
        pairs = {layer: frozen_adapter.factor_names(layer) for layer in self._layers}
        return {layer: Factors(weights[a].whole(), weights[b].whole()) for layer, (a, b) in pairs.items()}

    def with_new_rows(self, base: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return these weights with the adapter's changes to the embeddings of new tokens."""
        weights = self._together_with(base)
        return {name: weights[name].whole().to(tensor.dtype) for name, tensor in base.items()}

    def merged_into(self, base: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """Return these weights with the adapter merged in, for an engine that computes in `dtype`."""
        weights = frozen_adapter.merged(self._together_with(base), self._model)
        result = {}
        for name, tensor in base.items():
            if name.removesuffix(".weight") in self._layers:
                result[name] = round_stochastically(weights[name].whole(), dtype, derive_seed(0, "merge", name))
            else:
                result[name] = weights[name].whole().to(tensor.dtype)
        return result

    def _together_with(self, base: dict[str, Tensor]) -> Weights:
        weights = self._tensors | {name: LazyTensor.of(tensor) for name, tensor in base.items()}
        return self._lora.freeze(weights) if self._lora else weights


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
