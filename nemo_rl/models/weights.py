"""A role's weights, from any origin and with its head and new tokens. Each is read only where it is asked for."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_rl.checkpoint.shards import Box, LazyTensor, Weights, box_at, size_of
from nemo_rl.checkpoint.tensors import open_shards
from nemo_rl.errors import UserError
from nemo_rl.models import frozen_adapter
from nemo_rl.models.frozen_adapter import Ranks
from nemo_rl.models.huggingface import (
    has_towers,
    is_classifier,
    is_tied,
    load_model_config,
    set_tied,
    shapes_of,
    skeleton,
    vocabulary_weights,
)
from nemo_rl.models.lora import Lora
from nemo_rl.models.model_files import has_weights
from nemo_rl.models.origin import fetch_weights, loading, locate, unpinned
from nemo_rl.models.peft_adapter import adapted_model, peft_ranks, with_peft_adapter
from nemo_rl.models.pretrained import Untrained, open_pretrained, untrained_parts
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.whole_model import WholeModel
from nemo_rl.remote import is_url

_ROWS_PER_READ = 4096


def initial_weights(recipe: Recipe) -> Weights:
    """Return the weights of the model that the recipe makes, with any frozen adapter and without the trained one."""
    weights = open_model(recipe.name, recipe.key)
    if recipe.head == "scalar":
        weights = _for_classifier(weights, recipe.name, recipe.key)
    return _fitted(weights, skeleton(recipe.config()), recipe.new_tokens)


def open_model(name: str, key: str) -> Weights:
    """Return a model's weights. An adapter that it was trained with is among them, as a frozen adapter."""
    with loading(key, name):
        origin = locate(name)
        if origin.checkpoint:
            weights, lora = open_role(origin.checkpoint / "policy")
            return lora.freeze(weights) if lora else weights
        if origin.base:
            return _open_peft(name, key)[0]
        fetch_weights(origin)
        return open_pretrained(origin.files, load_model_config(name, key))[0]


def open_untrained(name: str, key: str, *, download: bool = True) -> Untrained:
    """Return the parts that no stage trained, from the pretrained model with which the chain of stages began.

    Without `download`, it returns nothing where their files would have to be fetched.
    """
    with loading(key, name):
        if is_url(name) and not download:
            return Untrained()
        origin = locate(name)
        if origin.checkpoint:
            return open_untrained(Recipe.load(origin.checkpoint / "policy").name, key, download=download)
        if origin.base:
            untrained = open_untrained(origin.base, key, download=download)
            if untrained.towers and has_towers(load_model_config(name, key)):  # which the adapter may change
                return replace(untrained, towers=_open_peft(name, key)[1] or untrained.towers)
            return untrained
        if download:
            fetch_weights(origin)
        elif not has_weights(origin.files):
            return Untrained()
        return untrained_parts(origin.files, load_model_config(name, key))


def _open_peft(name: str, key: str) -> tuple[Weights, Weights]:
    """Return the weights of a peft adapter on its base, and the towers if it was made on a model with them."""
    origin = locate(name)
    assert origin.base
    base = open_model(origin.base, key)
    config = load_model_config(name, key)
    untie = is_tied(load_model_config(origin.base, key)) and not is_tied(config)
    if untie:  # peft puts the adapter on the model as it was
        set_tied(config, True)
    if is_classifier(config):
        base = _for_classifier(base, origin.base, key)
    whole = adapted_model(origin.files, config)
    known = base[vocabulary_weights(whole.trained)[0]].shape[0]
    base = _fitted(base, whole.trained, tuple(range(known, config.get_text_config().vocab_size)))
    towers = _towers(origin.base, key) if whole.has_towers else {}
    return whole.split(with_peft_adapter(origin.files, whole.join(base, towers), whole.model, untie=untie))


def _towers(name: str, key: str) -> Weights:
    towers = open_untrained(name, key).towers
    if not towers:
        raise UserError(f"the files of {unpinned(name)} hold only the language model, and all of the model is needed")
    return towers


def _for_classifier(weights: Weights, name: str, key: str) -> Weights:
    """The classifier of a multimodal model includes its towers, and so goes by the whole model's names."""
    config = load_model_config(name, key)
    if not has_towers(config):
        return weights
    whole = WholeModel(config)
    return whole.join(weights, frozen_adapter.merged(_towers(name, key), whole.model))


def open_role(folder: Path) -> tuple[Weights, Lora | None]:
    """Open one role's folder in a checkpoint. With LoRA it holds only the adapter, and names its base."""
    recipe = Recipe.load(folder)
    if not recipe.lora.rank:
        model = skeleton(load_model_config(f"{folder}/huggingface"))
        shapes = shapes_of(model) | frozen_adapter.factor_shapes(model, frozen_adapter.saved_ranks(folder))
        return open_shards(folder / "weights", shapes), None
    with _needing_the_base(folder, recipe):
        base = initial_weights(recipe)
    model = skeleton(recipe.config())
    lora = Lora(recipe, model)
    return base | lora.open(folder / "weights", lora.sample(frozen_adapter.merged(base, model))), lora


def frozen_ranks(name: str, key: str, *, is_scalar: bool = False) -> Ranks:
    """Return the rank, on each layer, of the frozen adapter that `open_model` gives. This reads no weights.

    With `is_scalar`, the layers have the names that they have in the model's classifier.
    """
    if is_scalar and has_towers(config := load_model_config(name, key)):
        return WholeModel(config).join(frozen_ranks(name, key), {})
    with loading(key, name):
        origin = locate(name)
        if origin.base:
            config = load_model_config(name, key)
            whole = adapted_model(origin.files, config)
            own, _ = whole.split(peft_ranks(origin.files, whole.model))
            return dict(Counter(frozen_ranks(origin.base, key, is_scalar=is_classifier(config))) + Counter(own))
        if not origin.checkpoint:
            return {}
        folder = origin.checkpoint / "policy"
        recipe = Recipe.load(folder)
        if not recipe.lora.rank:
            return frozen_adapter.saved_ranks(folder)
        with _needing_the_base(folder, recipe):
            return adapter_ranks(recipe)


def adapter_ranks(recipe: Recipe) -> Ranks:
    """Return the rank, on each layer, of the recipe's frozen and trained adapters together."""
    ranks = Counter(frozen_ranks(recipe.name, recipe.key, is_scalar=recipe.head == "scalar"))
    if recipe.lora.rank:
        ranks.update(dict.fromkeys(Lora(recipe, skeleton(recipe.config())).targets, recipe.lora.rank))
    return dict(ranks)


def download_model(name: str, key: str) -> None:
    """Fetch from the Hub whatever weights `open_model` will read."""
    with loading(key, name):
        origin = locate(name)
        if origin.checkpoint:
            recipe = Recipe.load(origin.checkpoint / "policy")
            if recipe.lora.rank:
                download_model(recipe.name, key)
        elif origin.base:
            download_model(origin.base, key)
        else:
            fetch_weights(origin)


@contextmanager
def _needing_the_base(folder: Path, recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(
            f"{folder.parent} holds an adapter for {recipe.label}, which does not load ({error})"
        ) from error


def _fitted(weights: Weights, model: Any, new_tokens: tuple[int, ...]) -> Weights:
    shapes = shapes_of(model)
    if is_classifier(model.config):  # a new scalar head is of zeros: no seed, and a first loss that is known
        weights = {
            name: LazyTensor.of(torch.zeros(shapes[name])) for name in shapes if name.startswith("score.")
        } | weights
    if new_tokens:
        weights = weights | {name: with_rows(weights[name], new_tokens) for name in vocabulary_weights(model)}
    for name in vocabulary_weights(model):
        if weights[name].shape[0] > shapes[name][0]:  # an adapter was made after the padding rows had been cut off
            weights = weights | {name: LazyTensor(shapes[name], weights[name].read)}
    return {name: weights[name] for name in [*shapes, *filter(frozen_adapter.is_factor, weights)]}


def with_rows(old: LazyTensor, tokens: tuple[int, ...]) -> LazyTensor:
    """New tokens start as the mean of the old ones, which barely changes what the model predicts."""
    size, *width = old.shape
    rows = sorted({*tokens, *range(size, max(tokens))})  # a tokenizer may have had tokens without a row

    @cache
    def mean() -> Tensor:
        spans = [slice(start, min(start + _ROWS_PER_READ, rows[0])) for start in range(0, rows[0], _ROWS_PER_READ)]
        sums = [old.read((span, *box_at([0] * len(width), width))).sum(0, dtype=torch.float64) for span in spans]
        return (torch.stack(sums).sum(0) / rows[0]).float()

    def read(box: Box) -> Tensor:
        values = torch.empty(size_of(box))
        first = box[0].start
        stop = box[0].stop
        if first < size:
            values[: size - first] = old.read((slice(first, min(stop, size)), *box[1:]))
        if inside := [row - first for row in rows if first <= row < stop]:
            values[inside] = mean()[box[1:]]
        return values

    return LazyTensor((max(size, rows[-1] + 1), *width), read)
