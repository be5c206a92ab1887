"""Opening a model's weights, whether its name is that of a pretrained model, a peft adapter or a checkpoint.

The weights are lazy tensors: each worker reads only the part that it asks for.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nemo_rl.checkpoint.shards import LazyTensor, Weights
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
from nemo_rl.models.new_tokens import with_new_tokens
from nemo_rl.models.origin import fetch_weights, loading, locate, unpinned
from nemo_rl.models.peft_adapter import adapted_model, peft_ranks, with_peft_adapter
from nemo_rl.models.pretrained import Untrained, open_pretrained, untrained_parts
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.whole_model import WholeModel
from nemo_rl.remote import is_url


def initial_weights(recipe: Recipe) -> Weights:
    """Return the weights that a recipe's model starts with, including its head and the rows of its new tokens.

    They include any frozen adapter, but not the adapter that is to be trained.
    """
    weights = open_model(recipe.name, recipe.key)
    if recipe.head == "scalar":
        weights = _for_classifier(weights, recipe.name, recipe.key)
    return _fit_to_model(weights, skeleton(recipe.config()), recipe.new_tokens)


def open_model(name: str, key: str) -> Weights:
    """Return a model's weights. An adapter that it was trained with is among them, as a frozen adapter."""
    with loading(key, name):
        origin = locate(name)
        if origin.checkpoint:
            weights, lora = open_role(origin.checkpoint / "policy")
            return lora.freeze(weights) if lora else weights
        if origin.base:
            weights, _ = _open_peft(name, key)
            return weights
        fetch_weights(origin)
        weights, _ = open_pretrained(origin.files, load_model_config(name, key))
        return weights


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
            if untrained.towers and has_towers(load_model_config(name, key)):
                _, adapted_towers = _open_peft(name, key)  # the adapter may change them
                return replace(untrained, towers=adapted_towers or untrained.towers)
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
    embedding = vocabulary_weights(whole.trained)[0]
    new_tokens = range(base[embedding].shape[0], config.get_text_config().vocab_size)
    base = _fit_to_model(base, whole.trained, tuple(new_tokens))
    towers = _required_towers(origin.base, key) if whole.has_towers else {}
    adapted = with_peft_adapter(origin.files, whole.join(base, towers), whole.model, untie=untie)
    return whole.split(adapted)


def _required_towers(name: str, key: str) -> Weights:
    """Return a multimodal model's towers, and refuse files that lack them."""
    towers = open_untrained(name, key).towers
    if not towers:
        raise UserError(f"the files of {unpinned(name)} hold only the language model, and all of the model is needed")
    return towers


def _for_classifier(weights: Weights, name: str, key: str) -> Weights:
    """Return a language model's weights as its classifier needs them.

    The classifier of a multimodal model includes the towers, and so uses the whole model's names.
    """
    config = load_model_config(name, key)
    if not has_towers(config):
        return weights
    whole = WholeModel(config)
    return whole.join(weights, frozen_adapter.merged(_required_towers(name, key), whole.model))


def open_role(folder: Path) -> tuple[Weights, Lora | None]:
    """Open one role's folder in a checkpoint, and return its weights and the LoRA adapter that it trained, if any.

    With LoRA the folder holds only the adapter, and the other weights come from the base that it names.
    """
    recipe = Recipe.load(folder)
    if not recipe.lora.rank:
        model = skeleton(load_model_config(f"{folder}/huggingface"))
        shapes = shapes_of(model) | frozen_adapter.factor_shapes(model, frozen_adapter.saved_ranks(folder))
        return open_shards(folder / "weights", shapes), None
    with _needing_the_base(folder, recipe):
        base = initial_weights(recipe)
    model = skeleton(recipe.config())
    lora = Lora(recipe, model)
    base_sample = lora.sample(frozen_adapter.merged(base, model))
    adapter = lora.open(folder / "weights", base_sample)
    return base | adapter, lora


def frozen_ranks(name: str, key: str, *, is_scalar: bool = False) -> Ranks:
    """Return the rank, on each layer, of the frozen adapter that `open_model` gives. This reads no weights.

    With `is_scalar`, the layers have the names that they have in the model's classifier.
    """
    if is_scalar:
        config = load_model_config(name, key)
        if has_towers(config):
            return WholeModel(config).join(frozen_ranks(name, key), {})
    with loading(key, name):
        origin = locate(name)
        if origin.base:
            config = load_model_config(name, key)
            whole = adapted_model(origin.files, config)
            own_ranks, _ = whole.split(peft_ranks(origin.files, whole.model))
            base_ranks = frozen_ranks(origin.base, key, is_scalar=is_classifier(config))
            return dict(Counter(base_ranks) + Counter(own_ranks))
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
        for layer in Lora(recipe, skeleton(recipe.config())).targets:
            ranks[layer] += recipe.lora.rank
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
    """Add to an error that the model which failed to load is the base of the adapter in `folder`."""
    try:
        yield
    except UserError as error:
        raise UserError(
            f"{folder.parent} holds an adapter for {recipe.label}, which does not load ({error})"
        ) from error


def _fit_to_model(weights: Weights, model: Any, new_tokens: tuple[int, ...]) -> Weights:
    """Return exactly the model's weights and the frozen factors, with any new head and new tokens' rows added."""
    shapes = shapes_of(model)
    weights = dict(weights)
    if is_classifier(model.config):
        # A new scalar head starts at zero, so it needs no seed and the first loss is known.
        for name, shape in shapes.items():
            if name.startswith("score.") and name not in weights:
                weights[name] = LazyTensor.of(torch.zeros(shape))
    for name in vocabulary_weights(model):
        if new_tokens:
            weights[name] = with_new_tokens(weights[name], new_tokens)
        if weights[name].shape[0] > shapes[name][0]:  # an adapter was made after the padding rows had been cut off
            weights[name] = LazyTensor(shapes[name], weights[name].read)
    factors = [name for name in weights if frozen_adapter.is_factor(name)]
    return {name: weights[name] for name in [*shapes, *factors]}
