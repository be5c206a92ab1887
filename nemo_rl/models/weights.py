"""A role's weights, from any origin and with its head and new tokens. Each is read only where it is asked for."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_rl.checkpoint.shards import Box, Lazy, Weights, box_at, size_of
from nemo_rl.checkpoint.tensors import open_shards
from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import (
    blank_model,
    is_classifier,
    load_model_config,
    named_weights,
    shapes_of,
    skeleton,
    vocabulary_weights,
)
from nemo_rl.models.lora import Lora
from nemo_rl.models.origin import loading, locate
from nemo_rl.models.pretrained import in_memory, open_pretrained
from nemo_rl.models.recipe import Recipe

_ROWS_PER_READ = 4096


def initial_weights(recipe: Recipe) -> Weights:
    """Those of the plain model that the recipe makes, without its adapter."""
    return _fitted(open_model(recipe.name, recipe.key), skeleton(recipe.config()), recipe.new_tokens)


def open_model(name: str, key: str) -> Weights:
    """An adapter that the model was trained with is merged in."""
    with loading(key, name):
        origin = locate(name)
        if origin.checkpoint:
            weights, lora = open_role(origin.checkpoint / "policy")
            return lora.merged(weights) if lora else weights
        config = load_model_config(name, key)
        if origin.base:
            return _merge_peft_folder(origin.files, open_model(origin.base, key), config)
        return open_pretrained(origin.files, config)


def open_role(folder: Path) -> tuple[Weights, Lora | None]:
    """One role's folder in a checkpoint. With LoRA it holds only the adapter, and names its base."""
    recipe = Recipe.load(folder)
    if not recipe.lora.rank:
        return open_shards(folder / "weights", shapes_of(skeleton(load_model_config(f"{folder}/huggingface")))), None
    try:
        base = initial_weights(recipe)
    except UserError as error:
        raise UserError(f"{folder.parent} holds an adapter for {recipe.name}, which does not load ({error})") from error
    lora = Lora(recipe, skeleton(recipe.config()))
    return base | lora.open(folder / "weights", lora.sample(base)), lora


def _merge_peft_folder(folder: str, base: Weights, config: Any) -> Weights:
    """peft's format has many variants, so peft itself merges it, into a whole model in memory."""
    from peft import PeftModel

    model = blank_model(config, torch.float32, "cpu")
    known = base[vocabulary_weights(model)[0]].shape[0]
    weights = _fitted(base, model, tuple(range(known, config.get_text_config().vocab_size)))
    for name, tensor in named_weights(model).items():
        tensor.copy_(weights[name].whole())
    return in_memory(PeftModel.from_pretrained(model, folder, torch_device="cpu").merge_and_unload())


def _fitted(weights: Weights, model: Any, new_tokens: tuple[int, ...]) -> Weights:
    shapes = shapes_of(model)
    if is_classifier(model.config):  # a new scalar head is of zeros: no seed, and a first loss that is known
        weights = {name: Lazy.of(torch.zeros(shapes[name])) for name in shapes if name.startswith("score.")} | weights
    if new_tokens:
        weights = weights | {name: _with_rows(weights[name], new_tokens) for name in vocabulary_weights(model)}
    return {name: weights[name] for name in shapes}


def _with_rows(old: Lazy, tokens: tuple[int, ...]) -> Lazy:
    """New tokens start as the mean of the old ones, which barely changes what the model predicts."""
    size, *width = old.shape
    rows = sorted({*tokens, *range(size, max(tokens))})  # a tokenizer may have had tokens without a row

    @cache
    def mean() -> Tensor:
        spans = [slice(start, min(start + _ROWS_PER_READ, rows[0])) for start in range(0, rows[0], _ROWS_PER_READ)]
        sums = [old.read((span, *box_at([0] * len(width), width))).sum(0, dtype=torch.float64) for span in spans]
        return (torch.stack(sums).sum(0) / rows[0]).float()

    def read(box: Box) -> Tensor:
        values, first, stop = torch.empty(size_of(box)), box[0].start, box[0].stop
        if first < size:
            values[: size - first] = old.read((slice(first, min(stop, size)), *box[1:]))
        if inside := [row - first for row in rows if first <= row < stop]:
            values[inside] = mean()[box[1:]]
        return values

    return Lazy((max(size, rows[-1] + 1), *width), read)
