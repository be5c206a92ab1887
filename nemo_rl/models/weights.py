"""Opening a model's weights, whether its name is that of a pretrained model, a peft adapter or a checkpoint.

The weights are lazy tensors: each worker reads only the part that it asks for. A multimodal model is opened as its
language model and its towers, whichever form it was saved in, so a stage can start from a stage of the other form.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from nemo_rl.checkpoint.shards import LazyTensor, Weights
from nemo_rl.checkpoint.tensors import open_shards
from nemo_rl.errors import UserError
from nemo_rl.models import frozen_adapter
from nemo_rl.models.forms import in_form, is_held_whole
from nemo_rl.models.four_bit.layers import Formats, formats_in, in_four_bits
from nemo_rl.models.four_bit.settings import has_quantized_base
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
from nemo_rl.models.pretrained import FileDetails, file_details, open_pretrained
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.remote_code import trusting
from nemo_rl.models.whole_model import WholeModel
from nemo_rl.remote import is_url

T = TypeVar("T")


def initial_weights(recipe: Recipe) -> Weights:
    """Return the weights that a recipe's model starts with, including its head and the rows of its new tokens.

    They include any frozen adapter, but not the adapter that is to be trained. Under QLoRA they are quantised, so
    whatever reads them gets the base that is trained on.
    """
    with trusting(recipe.trust_remote_code):
        weights = open_model(recipe.name, recipe.key)
        config = recipe.config()  # after the weights, which show whether a Hub model's head is tied
        if is_held_whole(config) and has_towers(stored := _text_config(recipe.name, recipe.key)):
            weights = WholeModel(stored).join(weights, _required_towers(recipe.name, recipe.key))
    model = skeleton(config)
    weights = _fit_to_model(weights, model, recipe.new_tokens)
    return in_four_bits(weights, model) if recipe.quantizes else weights


def four_bit_formats(recipe: Recipe) -> Formats:
    """Return the format of each layer that a recipe's model holds in 4 bits."""
    if not recipe.holds_4bit:
        return {}
    return formats_in(initial_weights(recipe), skeleton(recipe.config()))


def open_model(name: str, key: str) -> Weights:
    """Return a model's weights, without any towers. An adapter that it was trained with is a frozen adapter in them."""
    with loading(key, name):
        origin = locate(name)
        if origin.checkpoint:
            weights, _ = _open_checkpoint(origin.checkpoint / "policy")
        elif origin.base:
            weights, _ = _open_peft(name, key)
        else:
            fetch_weights(origin)
            weights, _ = open_pretrained(origin.files, _text_config(name, key))
        return weights


def open_towers(name: str, key: str) -> Weights:
    """Return a multimodal model's towers, from the last stage that held them. Its files may have none."""
    with loading(key, name):
        if not has_towers(_text_config(name, key)):
            return {}
        origin = locate(name)
        if origin.checkpoint:
            folder = origin.checkpoint / "policy"
            if is_held_whole(saved_config(folder)):
                return _open_checkpoint(folder)[1]
            return open_towers(Recipe.load(folder).name, key)
        if origin.base:  # the adapter may change them
            return _open_peft(name, key)[1] or open_towers(origin.base, key)
        fetch_weights(origin)
        return open_pretrained(origin.files, _text_config(name, key))[1]


def first_file_details(name: str, key: str, *, download: bool = True) -> FileDetails | None:
    """Return what an export takes from the files of the pretrained model with which the chain of stages began.

    Without `download`, it returns None where those files would have to be fetched.
    """
    with loading(key, name):
        if is_url(name) and not download:
            return None
        origin = locate(name)
        if origin.checkpoint:
            return first_file_details(Recipe.load(origin.checkpoint / "policy").name, key, download=download)
        if origin.base:
            return first_file_details(origin.base, key, download=download)
        if download:
            fetch_weights(origin)
        elif not has_weights(origin.files):
            return None
        return file_details(origin.files, _text_config(name, key))


def saved_config(folder: Path) -> Any:
    """Return the config in the policy's folder of a checkpoint, in the form in which the run held the model."""
    return in_form(load_model_config(f"{folder}/huggingface"), Recipe.load(folder).form)


def _text_config(name: str, key: str) -> Any:
    return in_form(load_model_config(name, key), "text")


def _open_checkpoint(folder: Path) -> tuple[Weights, Weights]:
    """Return the weights in the policy's folder of a checkpoint, and the towers if the run held them."""
    weights, lora = open_role(folder)
    return _split_saved(lora.freeze(weights) if lora else weights, folder)


def _split_saved(entries: dict[str, T], folder: Path) -> tuple[dict[str, T], dict[str, T]]:
    """Divide entries by a checkpoint's names into those of the language model and those of the towers."""
    config = saved_config(folder)
    if is_held_whole(config):
        return WholeModel(in_form(config, "text")).split(entries)
    return entries, {}


def _open_peft(name: str, key: str) -> tuple[Weights, Weights]:
    """Return the weights of a peft adapter on its base, and the towers if it was made on a model with them."""
    origin = locate(name)
    assert origin.base
    base = open_model(origin.base, key)
    config = _text_config(name, key)
    untie = is_tied(load_model_config(origin.base, key)) and not is_tied(config)
    if untie:  # peft puts the adapter on the model as it was
        set_tied(config, True)
    whole = adapted_model(origin.files, config)
    embedding = vocabulary_weights(whole.trained)[0]
    new_tokens = range(base[embedding].shape[0], config.get_text_config().vocab_size)
    base = _fit_to_model(base, whole.trained, tuple(new_tokens))
    if has_quantized_base(origin.files):
        base = in_four_bits(base, whole.trained)
    towers = _required_towers(origin.base, key) if whole.has_towers else {}
    adapted = with_peft_adapter(origin.files, whole.join(base, towers), whole.model, untie=untie)
    return whole.split(adapted)


def _required_towers(name: str, key: str) -> Weights:
    """Return a multimodal model's towers, and refuse files that lack them."""
    towers = open_towers(name, key)
    if not towers:
        raise UserError(f"the files of {unpinned(name)} hold only the language model, and all of the model is needed")
    return towers


def open_role(folder: Path) -> tuple[Weights, Lora | None]:
    """Open one role's folder in a checkpoint, and return its weights and the LoRA adapter that it trained, if any.

    With LoRA the folder holds only the adapter, and the other weights come from the base that it names.
    """
    recipe = Recipe.load(folder)
    if not recipe.lora.rank:
        model = skeleton(saved_config(folder))
        shapes = shapes_of(model) | frozen_adapter.factor_shapes(model, frozen_adapter.saved_ranks(folder))
        return open_shards(folder / "weights", shapes), None
    with _needing_the_base(folder, recipe):
        base = initial_weights(recipe)
    model = skeleton(recipe.config())
    lora = Lora(recipe, model)
    base_sample = lora.sample(frozen_adapter.merged(base, model))
    adapter = lora.open(folder / "weights", base_sample)
    return base | adapter, lora


def frozen_ranks(recipe: Recipe) -> Ranks:
    """Return the rank, on each layer, of the frozen adapter that `initial_weights` gives. This reads no weights."""
    with trusting(recipe.trust_remote_code), loading(recipe.key, recipe.name):
        ranks = _ranks_of(recipe.name, recipe.key, in_towers=False)
        if not is_held_whole(recipe.config()):
            return ranks
        whole = WholeModel(_text_config(recipe.name, recipe.key))
        return whole.join(ranks, _ranks_of(recipe.name, recipe.key, in_towers=True))


def _ranks_of(name: str, key: str, *, in_towers: bool) -> Ranks:
    """Return the frozen adapter's ranks in what `open_model` gives, or else in what `open_towers` gives."""
    origin = locate(name)
    if origin.base:
        whole = adapted_model(origin.files, _text_config(name, key))
        language, towers = whole.split(peft_ranks(origin.files, whole.model))
        own = towers if in_towers else language
        return dict(Counter(_ranks_of(origin.base, key, in_towers=in_towers)) + Counter(own))
    if not origin.checkpoint:
        return {}
    folder = origin.checkpoint / "policy"
    recipe = Recipe.load(folder)
    if in_towers and not is_held_whole(saved_config(folder)):
        return _ranks_of(recipe.name, key, in_towers=True)
    if recipe.lora.rank:
        with _needing_the_base(folder, recipe):
            ranks = adapter_ranks(recipe)
    else:
        ranks = frozen_adapter.saved_ranks(folder)
    language, towers = _split_saved(ranks, folder)
    return towers if in_towers else language


def adapter_ranks(recipe: Recipe) -> Ranks:
    """Return the rank, on each layer, of the recipe's frozen and trained adapters together."""
    ranks = Counter(frozen_ranks(recipe))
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
