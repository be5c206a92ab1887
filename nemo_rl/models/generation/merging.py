"""With LoRA, a sync carries the adapter alone. Each engine's worker adds it to the base in the model's own files."""

from functools import partial

import torch
from torch import Tensor, nn

from nemo_rl.checkpoint.shards import Box, Lazy
from nemo_rl.distributed.buckets import Entry, plan_buckets
from nemo_rl.models.generation.interface import Engine, EngineSpec
from nemo_rl.models.huggingface import named_weights, skeleton
from nemo_rl.models.lora import Lora
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weights import initial_weights


class Merger:
    def __init__(self, recipe: Recipe, spec: EngineSpec, device: torch.device) -> None:
        model, dtype = skeleton(recipe.config()), compute_dtype(spec.precision, device)
        self._recipe, self._device = recipe, device
        self._lora = Lora(recipe, model)
        self.shapes = self._lora.shapes
        self._entries = {
            name: Entry(name, tuple(tensor.shape), dtype if isinstance(tensor, nn.Parameter) else tensor.dtype)
            for name, tensor in named_weights(model).items()
        }
        self._buckets = plan_buckets(self._entries.values(), spec.options.sync_bucket_bytes)
        self._adapter: dict[str, Tensor] = {}

    def take(self, weights: dict[str, Tensor]) -> None:
        self._adapter |= weights

    def merge_into(self, engine: Engine) -> None:
        base = {
            name: Lazy(weight.shape, partial(self._read, name, weight))
            for name, weight in initial_weights(self._recipe).items()
        }
        merged = self._lora.merged(base | {name: Lazy.of(tensor) for name, tensor in self._adapter.items()})
        for bucket in self._buckets:
            engine.load({entry.name: merged[entry.name].whole().to(entry.dtype) for entry in bucket.entries})
        self._adapter = {}

    def _read(self, name: str, weight: Lazy, box: Box) -> Tensor:
        """Rounded as the trainer's copy of the base is."""
        return weight.read(box).to(self._device, self._entries[name].dtype, copy=True)
