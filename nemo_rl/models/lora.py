"""A LoRA adapter's tensors and their initial values, whichever backend runs it."""

import math
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nemo_rl.checkpoint.shards import Box, LazyTensor, Weights, box_at
from nemo_rl.checkpoint.tensors import open_shards
from nemo_rl.errors import UserError
from nemo_rl.models import frozen_adapter
from nemo_rl.models.adapted_linear import linear_layers
from nemo_rl.models.huggingface import shapes_of, vocabulary_weights
from nemo_rl.models.recipe import Recipe
from nemo_rl.seeds import derive_seed

SAMPLE = "base_sample"


class Lora:
    """The tensors of a recipe's LoRA adapter.

    `shapes` lists what is trained: `LAYER.lora_A.weight` and `LAYER.lora_B.weight`, a scalar head, and `MATRIX.rows`, a
    change to the rows of `tokens` in the embedding and the head.
    """

    def __init__(self, recipe: Recipe, model: Any) -> None:
        self.recipe = recipe
        self.options = recipe.lora
        self.scaling = recipe.lora.alpha / recipe.lora.rank
        self.targets = _targets(model, recipe)
        self.tokens = tuple(sorted({*recipe.new_tokens, *recipe.unlearned_tokens}))
        self._transposed = {name for name in self.targets if isinstance(model.get_submodule(name), Conv1D)}
        self._base = base = shapes_of(model)
        self.shapes = {name: shape for name, shape in base.items() if name.startswith("score.")}
        for name in self.targets:
            if name in self._transposed:
                inputs, outputs = base[f"{name}.weight"]
            else:
                outputs, inputs = base[f"{name}.weight"]
            self.shapes[f"{name}.lora_A.weight"] = (recipe.lora.rank, inputs)
            self.shapes[f"{name}.lora_B.weight"] = (outputs, recipe.lora.rank)
        if self.tokens:
            for name in vocabulary_weights(model):
                if name.endswith(".weight"):
                    self.shapes[rows_of(name)] = (len(self.tokens), base[name][1])

    def peft_config(self, **more: Any) -> Any:
        from peft import LoraConfig  # which takes a second to import

        return LoraConfig(lora_dropout=self.options.dropout, fan_in_fan_out=bool(self._transposed), **more)

    def initial(self) -> Weights:
        """Return the adapter's initial weights, which are drawn when they are read."""
        return {
            name: LazyTensor(shape, partial(self._draw, name))
            for name, shape in self.shapes.items()
            if name not in self._base
        }

    def sample(self, base: Weights) -> Tensor:
        """Return a few values from each of the base's weights, by which to notice that the base has been replaced."""
        corners = [w.read(box_at([0] * len(w.shape), [min(2, n) for n in w.shape])) for w in base.values()]
        return torch.cat([corner.flatten().float() for corner in corners])

    def open(self, folder: Path, sample: Tensor, *, strict: bool = True) -> Weights:
        """Open a saved adapter, and refuse it if it was trained on another base than `sample` comes from."""
        saved = open_shards(folder, self.shapes | {SAMPLE: tuple(sample.shape)}, strict=strict)
        if SAMPLE in saved and not torch.allclose(saved.pop(SAMPLE).whole(), sample, rtol=0, atol=1e-6):
            raise UserError(f"the adapter in {folder} was trained on other weights than {self.recipe.label} has now")
        return saved

    def freeze(self, weights: Weights) -> Weights:
        """Return the weights of the same model once this adapter has become part of its frozen adapter.

        `weights` has all of both adapters' tensors, and any of the base's.
        """
        result = {}
        for name, weight in weights.items():
            if name in self._base and rows_of(name) in self.shapes:
                result[name] = LazyTensor(weight.shape, partial(self._with_rows, weights, name))
            elif name in self._base or frozen_adapter.is_factor(name):
                result[name] = weight
        for layer in self.targets:
            a = weights[f"{layer}.lora_A.weight"]
            b = weights[f"{layer}.lora_B.weight"]
            result |= frozen_adapter.extended(weights, layer, a, LazyTensor(b.shape, partial(self._scaled, b)))
        return result

    def _scaled(self, factor: LazyTensor, box: Box) -> Tensor:
        return factor.read(box).float() * self.scaling

    def _with_rows(self, weights: Weights, name: str, box: Box) -> Tensor:
        change = weights[rows_of(name)].read((slice(0, len(self.tokens)), box[1]))
        return add_rows(weights[name].read(box).float(), box[0].start, self.tokens, change)

    def _draw(self, name: str, box: Box) -> Tensor:
        """Return a part of an initial tensor. It is drawn whole and from its own seed, so every layout starts alike."""
        tensor = torch.zeros(self.shapes[name])
        method = self.options.init_method
        layer, is_first_factor, _ = name.partition(".lora_A")
        generator = torch.Generator().manual_seed(derive_seed(self.recipe.seed, "lora", layer))
        if is_first_factor and method == "kaiming":
            nn.init.kaiming_uniform_(tensor, a=math.sqrt(5), generator=generator)
        elif is_first_factor and method == "xavier":
            nn.init.xavier_normal_(tensor, generator=generator)
        elif is_first_factor:
            nn.init.normal_(tensor, std=1 / len(tensor), generator=generator)
        return tensor[box]


def rows_of(matrix: str) -> str:
    """Return the name of the tensor that holds the changes to a matrix's rows."""
    return f"{matrix.removesuffix('.weight')}.rows"


def add_rows(weight: Tensor, first_token: int, tokens: tuple[int, ...], change: Tensor) -> Tensor:
    """Add `change` to the rows of `tokens`. `weight` is the part of a matrix that begins at `first_token`."""
    rows = torch.tensor(tokens, device=weight.device) - first_token
    inside = (rows >= 0) & (rows < len(weight))
    return weight.index_add(0, rows[inside], change[inside].to(weight.dtype))


def _targets(model: Any, recipe: Recipe) -> list[str]:
    """Return the names of the layers to adapt. Every pattern must match a layer, which peft does not check."""
    linear = linear_layers(model)
    section = f"{recipe.section}.lora"

    def matching(option: str) -> set[str]:
        patterns = getattr(recipe.lora, option) or []
        found = set()
        if isinstance(patterns, str):
            patterns = patterns.split(",")
        for pattern in patterns:
            names = [n for n in linear if pattern == "all-linear" or fnmatchcase(f".{n}", f"*.{pattern.strip()}")]
            if not names:
                kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear))
                raise UserError(f"{section}.{option}: {pattern!r} matches none of the body's linear layers: {kinds}")
            found.update(names)
        return found

    if targets := sorted(matching("target_modules") - matching("exclude_modules")):
        return targets
    raise UserError(f"{section}.exclude_modules leaves no layer to adapt")
