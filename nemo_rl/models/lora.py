"""A LoRA adapter's tensors and their initial values, whichever backend runs it."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.checkpoint.shards import Box, LazyTensor, Weights, box_at
from nemo_rl.checkpoint.tensors import open_shards
from nemo_rl.errors import UserError
from nemo_rl.models import frozen_adapter
from nemo_rl.models.adapted_layers import BaseWeight, is_expert_layer
from nemo_rl.models.huggingface import shapes_of, vocabulary_weights
from nemo_rl.models.lora_start import saved_factors
from nemo_rl.models.lora_targets import find_targets
from nemo_rl.models.recipe import Recipe
from nemo_rl.seeds import derive_seed
from nemo_rl.upload import upload

SAMPLE = "base_sample"  # the name under which a checkpoint holds the result of `Lora.sample`


class Lora:
    """The tensors of a recipe's LoRA adapter. `model` is a skeleton of the model that it adapts.

    Attributes:
        targets: The names of the adapted layers, as `adapted_layers.py` describes them.
        expert_targets: Those of them that are projections of stacked experts.
        tokens: The tokens whose rows in the embedding and the head are trained too.
        shapes: The shape of each trained tensor, by name. Those are `LAYER.lora_A.weight` and `LAYER.lora_B.weight`,
            a scalar head if the model has one, and `MATRIX.rows`, which is the change to the rows of `tokens`.
    """

    def __init__(self, recipe: Recipe, model: Any) -> None:
        self.recipe = recipe
        self.options = recipe.lora
        self.scaling = recipe.lora.alpha / recipe.lora.rank
        self.targets = find_targets(model, recipe)
        self.expert_targets = [layer for layer in self.targets if is_expert_layer(model, layer)]
        self.tokens = tuple(sorted({*recipe.new_tokens, *recipe.unlearned_tokens}))
        self._base_shapes = shapes_of(model)
        self.shapes = self._trained_shapes(model)

    def initial(self) -> Weights:
        """Return the adapter's initial weights: those of `init_from`, or else ones that are drawn when read."""
        drawn = {
            name: LazyTensor(shape, partial(self._read_initial, name))
            for name, shape in self.shapes.items()
            if name not in self._base_shapes
        }
        return drawn | (saved_factors(self.options.init_from) if self.options.init_from else {})

    def sample(self, base: Weights) -> Tensor:
        """Return a few values from each of the base's weights, by which to notice that the base has been replaced."""
        corners = []
        for weight in base.values():
            size = [min(2, length) for length in weight.shape]
            corner = weight.read(box_at([0] * len(size), size))
            corners.append(corner.flatten().float())
        return torch.cat(corners)

    def open(self, folder: Path, sample: Tensor, *, strict: bool = True) -> Weights:
        """Open a saved adapter. It is refused if `sample`, from the base as it is now, differs from the saved one."""
        saved = open_shards(folder, self.shapes | {SAMPLE: tuple(sample.shape)}, strict=strict)
        saved_sample = saved.pop(SAMPLE, None)
        if saved_sample is not None and not torch.allclose(saved_sample.whole(), sample, rtol=0, atol=1e-6):
            raise UserError(f"the adapter in {folder} was trained on other weights than {self.recipe.label} has now")
        return saved

    def freeze(self, weights: Weights) -> Weights:
        """Fold this adapter into the model's frozen adapter, and return the weights of the equivalent model.

        `weights` must have all the tensors of both adapters, and may have any of the base's.
        """
        result = {}
        for name, weight in weights.items():
            if name in self._base_shapes and rows_of(name) in self.shapes:
                result[name] = LazyTensor(weight.shape, partial(self._read_with_trained_rows, weights, name))
            elif name in self._base_shapes or frozen_adapter.is_factor(name):
                result[name] = weight
        for layer in self.targets:
            a = weights[f"{layer}.lora_A.weight"]
            b = weights[f"{layer}.lora_B.weight"]
            scaled_b = LazyTensor(b.shape, partial(self._read_scaled, b))
            result |= frozen_adapter.extended(weights, layer, a, scaled_b)
        return result

    def _trained_shapes(self, model: Any) -> dict[str, tuple[int, ...]]:
        base = self._base_shapes
        shapes = {name: shape for name, shape in base.items() if name.startswith("score.")}
        for layer in self.targets:
            shape_a, shape_b = BaseWeight.of(model, layer).factor_shapes(self.options.rank)
            shapes[f"{layer}.lora_A.weight"] = shape_a
            shapes[f"{layer}.lora_B.weight"] = shape_b
        if self.tokens:
            for name in vocabulary_weights(model):
                if name.endswith(".weight"):
                    shapes[rows_of(name)] = (len(self.tokens), base[name][1])
        return shapes

    def _read_scaled(self, factor: LazyTensor, box: Box) -> Tensor:
        return factor.read(box).float() * self.scaling

    def _read_with_trained_rows(self, weights: Weights, name: str, box: Box) -> Tensor:
        """Read one box of the embedding or the head, with the trained change to the rows of `tokens` added."""
        change = weights[rows_of(name)].read((slice(0, len(self.tokens)), box[1]))
        return add_rows(weights[name].read(box).float(), box[0].start, self.tokens, change)

    def _read_initial(self, name: str, box: Box) -> Tensor:
        """Return a part of an initial tensor. Each matrix is drawn from its own seed, so every layout starts alike."""
        part = torch.zeros([extent.stop - extent.start for extent in box])
        if ".lora_A" not in name:  # the others start at zero, so a new adapter changes nothing
            return part
        layer = name.partition(".lora_A")[0]
        shape = self.shapes[name]
        if layer not in self.expert_targets:
            return self._draw_a(shape, derive_seed(self.recipe.seed, "lora", layer))[box]
        for matrix, expert in zip(part, range(box[0].start, box[0].stop), strict=True):
            matrix.copy_(self._draw_a(shape[1:], derive_seed(self.recipe.seed, "lora", layer, expert))[box[1:]])
        return part

    def _draw_a(self, shape: tuple[int, ...], seed: int) -> Tensor:
        tensor = torch.empty(shape)
        generator = torch.Generator().manual_seed(seed)
        if self.options.init_method == "kaiming":
            nn.init.kaiming_uniform_(tensor, a=math.sqrt(5), generator=generator)
        elif self.options.init_method == "xavier":
            nn.init.xavier_normal_(tensor, generator=generator)
        else:
            nn.init.normal_(tensor, std=1 / self.options.rank, generator=generator)
        return tensor


def rows_of(matrix: str) -> str:
    """Return the name of the tensor that holds the changes to a matrix's rows."""
    return f"{matrix.removesuffix('.weight')}.rows"


def add_rows(weight: Tensor, first_token: int, tokens: tuple[int, ...], change: Tensor) -> Tensor:
    """Add `change` to the rows of `tokens`. `weight` is the part of a matrix that begins at `first_token`."""
    rows = torch.tensor(tokens) - first_token
    inside = ((rows >= 0) & (rows < len(weight))).nonzero()[:, 0]
    own_change = change.index_select(0, upload(inside, change.device))
    return weight.index_add(0, upload(rows[inside], weight.device), own_change.to(weight.dtype))
