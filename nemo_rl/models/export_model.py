"""Writing a whole model in transformers' format, a file at a time."""

import json
import logging
import math
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from nemo_rl.checkpoint.shards import Weights
from nemo_rl.errors import UserError
from nemo_rl.models import frozen_adapter
from nemo_rl.models.conversions import as_published
from nemo_rl.models.families import add_engine_settings
from nemo_rl.models.forms import in_form, is_vision_model, language_config
from nemo_rl.models.huggingface import (
    has_towers,
    is_classifier,
    load_generation_config,
    named_weights,
    shapes_of,
    skeleton,
)
from nemo_rl.models.model_files import EMBEDDING, HEAD
from nemo_rl.models.new_tokens import with_new_tokens
from nemo_rl.models.pretrained import FileDetails
from nemo_rl.models.recipe import Recipe, processor_folder
from nemo_rl.models.remote_code import copy_code, has_own_code
from nemo_rl.models.tokenizer import PROCESSOR_FILES, load_processor, load_tokenizer
from nemo_rl.models.unused_tensors import mtp_layers, remove_mtp_layers
from nemo_rl.models.weights import first_file_details, open_towers, saved_config
from nemo_rl.models.whole_model import WholeModel

log = logging.getLogger("nemo_rl")

_VOCABULARY_WEIGHT = re.compile(rf"\.({EMBEDDING}|{HEAD}|shared_head\.head)\.weight$")


def write_model(source: Path, weights: Weights, folder: Path, dtype: torch.dtype, file_bytes: int) -> WholeModel:
    """Write `weights`, with any frozen adapter merged in, and the parts of the base that were not trained.

    `source` is the policy's folder in a checkpoint, which has the config and the tokenizer. The result
    describes the model that was written.
    """
    name = str(source / "huggingface")
    recipe = Recipe.load(source)
    config = saved_config(source)
    towers = _towers(recipe, config)
    whole = WholeModel(config, with_towers=bool(towers))
    if has_towers(config) and not towers:
        config = language_config(config)
    weights = whole.join(weights, towers)
    base = None if is_classifier(config) else _details_of_base(recipe, config)
    if base is None:
        remove_mtp_layers(config)
        base = FileDetails()
    weights = frozen_adapter.merged(weights, whole.model) | _with_all_tokens(base.carried, config)

    _write_tokenizer(name, recipe, config, folder)
    _write_configs(name, config, whole.model, folder, dtype)
    _write_weights(whole.model, weights, base.tower_names, folder, dtype, file_bytes)
    return whole


def _write_tokenizer(name: str, recipe: Recipe, config: Any, folder: Path) -> None:
    """Write the run's tokenizer and chat template, and a multimodal model's processor."""
    tokenizer = load_tokenizer(name, "export")
    tokenizer.save_pretrained(folder)
    if is_vision_model(config):
        load_processor(name, {}).save(folder, tokenizer)
    elif config.sub_configs:
        with suppress(UserError):  # the run could do without its base, which is gone
            _copy_processor(Path(processor_folder(recipe.name)), folder)


def _write_configs(name: str, config: Any, model: Any, folder: Path, dtype: torch.dtype) -> None:
    """Write `config.json` with the exported class and dtype, and `generation_config.json` if the model generates."""
    config.architectures = [type(model).__name__]
    add_engine_settings(config)
    config.dtype = dtype
    for key in config.sub_configs:
        sub_config = getattr(config, key, None)
        if sub_config is not None:
            sub_config.dtype = dtype
    if has_own_code(config):
        copy_code(name, folder)
    else:  # the export is for transformers' own implementation, on which it was trained
        vars(config).pop("auto_map", None)
    in_form(config, None).save_pretrained(folder)
    if model.can_generate():
        load_generation_config(name, config).save_pretrained(folder)


def _towers(recipe: Recipe, config: Any) -> Weights:
    """Return the towers that the run did not hold, from its base.

    A run that trained all weights can do without its base, so its export goes ahead if that is gone.
    """
    if not has_towers(config):
        return {}
    try:
        towers = open_towers(recipe.name, recipe.key)
        whole = WholeModel(config)
        _, expected = whole.split(shapes_of(whole.model))
        found = {name: tensor.shape for name, tensor in towers.items() if not frozen_adapter.is_factor(name)}
        if towers and found != expected:
            raise UserError(f"{recipe.label} now holds another model")
    except UserError as error:
        log.warning("The export holds only the language model, since the other parts are in its base: %s", error)
        return {}
    return towers


def _details_of_base(recipe: Recipe, config: Any) -> FileDetails | None:
    """Return what the export takes from the base's files, or None if the base is gone."""
    has_mtp_layers = mtp_layers(config) > 0
    may_have_some = has_mtp_layers or bool(config.sub_configs or skeleton(config)._keys_to_ignore_on_load_unexpected)
    try:
        return first_file_details(recipe.name, recipe.key, download=may_have_some)
    except UserError as error:
        if has_mtp_layers:
            log.warning("The export has no multi-token-prediction layers, since they are in its base: %s", error)
        return None


def _with_all_tokens(carried: Weights, config: Any) -> Weights:
    """Add rows for new tokens to a multi-token-prediction layer's own embedding and head."""
    size = config.get_text_config().vocab_size
    result = dict(carried)
    for name, tensor in carried.items():
        if _VOCABULARY_WEIGHT.search(name) and tensor.shape[0] < size:
            result[name] = with_new_tokens(tensor, tuple(range(tensor.shape[0], size)))
    return result


def _copy_processor(base: Path, folder: Path) -> None:
    """Copy the settings for images and sound, without which vLLM does not load a multimodal model."""
    for name in PROCESSOR_FILES:
        if (base / name).exists():
            settings = json.loads((base / name).read_bytes())
            settings.pop("chat_template", None)  # the run's is in a file of its own
            (folder / name).write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _write_weights(
    model: Any, weights: Weights, file_names: dict[str, str], folder: Path, dtype: torch.dtype, file_bytes: int
) -> None:
    """Write the weights as safetensors files, with an index if there are several."""
    groups = _split_into_files(weights, file_bytes // dtype.itemsize)
    index: dict[str, str] = {}
    total_size = 0
    for number, group in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else "model.safetensors"
        sizes = _write_file(model, group, file_names, folder / file, dtype)
        index |= dict.fromkeys(sizes, file)
        total_size += sum(sizes.values())
    if len(groups) > 1:
        content = {"metadata": {"total_size": total_size}, "weight_map": index}
        (folder / "model.safetensors.index.json").write_text(json.dumps(content, indent=2))


def _write_file(
    model: Any, weights: Weights, file_names: dict[str, str], path: Path, dtype: torch.dtype
) -> dict[str, int]:
    """Write one file of weights, and return the size in bytes of each tensor by its name in the file.

    Names in a file can differ from those in memory. For example, experts are stacked in memory and stored one by one.
    `file_names` has those that are not left to transformers.
    """
    model_weights = named_weights(model)
    tensors = {}
    carried = {}
    for name, weight in weights.items():
        tensor = weight.whole()
        if name not in model_weights:  # copied, because safetensors refuses tensors that share their memory
            carried[name] = tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
        elif isinstance(model_weights[name], nn.Parameter):
            tensors[name] = tensor.to(dtype)
        else:  # a buffer keeps its own dtype
            tensors[name] = tensor.to(model_weights[name].dtype)
    named = {file_names[name]: tensors.pop(name) for name in list(tensors) if name in file_names}
    tensors = as_published(model, tensors) | named | carried
    save_tensors(tensors, path)
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def _split_into_files(weights: Weights, values_per_file: int) -> list[Weights]:
    """Divide the weights into files. A layer stays in one, because transformers may join its tensors."""
    layers: dict[str, Weights] = defaultdict(dict)
    for name, weight in weights.items():
        layer_name = re.sub(r"(\.\d+)\..*", r"\1", name)  # model.layers.3.mlp.up_proj.weight -> model.layers.3
        layers[layer_name][name] = weight
    groups: list[Weights] = []
    room = 0
    for layer in layers.values():
        size = sum(math.prod(weight.shape) for weight in layer.values())
        if size > room:
            groups.append({})
            room = values_per_file
        groups[-1] |= layer
        room -= size
    return groups


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a safetensors file with the metadata that transformers expects."""
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
