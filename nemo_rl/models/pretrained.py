"""The weights in a Hugging Face model's files, by the names that they have in memory.

Every weight of the model must come from the files. Every tensor in the files must be a weight, be copied to exports
as it is, or be a buffer that the model computes itself (see unused_tensors.py). Anything else is refused.
"""

import logging
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.pytorch_utils import Conv1D

from nemo_rl.checkpoint.shards import LazyTensor, Weights
from nemo_rl.errors import UserError
from nemo_rl.models.conversions import can_be_lazy, converted
from nemo_rl.models.families import family_of
from nemo_rl.models.four_bit.tensors import FourBitTensor
from nemo_rl.models.huggingface import named_weights, shapes_of, stored_config
from nemo_rl.models.model_files import are_equal, read_tensors, weight_files
from nemo_rl.models.quantized import dequantized, quantization_of
from nemo_rl.models.unused_tensors import carried_tensors, some_of
from nemo_rl.models.whole_model import WholeModel

log = logging.getLogger("nemo_rl")


@dataclass(frozen=True)
class FileDetails:
    """What an export takes from the files of its base, besides weights."""

    carried: Weights = field(default_factory=dict)  # what transformers does not load, by its names in the files
    # The towers' names in the files, by their names in memory. transformers would write some otherwise.
    tower_names: dict[str, str] = field(default_factory=dict)


@dataclass
class _Match:
    """How the tensors in the files fit one model."""

    found: Weights = field(default_factory=dict)  # by the model's names
    keys: dict[str, str] = field(default_factory=dict)  # the names in the files of those that are stored as they are
    unused: Weights = field(default_factory=dict)  # by their names in the files
    needs_transformers: bool = False  # whether some conversion cannot be done lazily


def open_pretrained(files: str, config: Any) -> tuple[Weights, Weights]:
    """Open a model's files, and return the weights that are trained and those of any towers.

    Nothing is read yet, unless the files are in a form that only transformers can convert.
    """
    whole, stored, match = _open(files, config)
    carried_tensors(match.unused, whole.model, files)  # this refuses a tensor of an unknown kind
    four_bit = _four_bit_weights(match.found, whole.model)
    if match.needs_transformers or weight_files(files)[0].suffix != ".safetensors":
        log.warning("The files of %s cannot be read in parts, so every worker loads the whole model.", files)
        used = {key: tensor for key, tensor in stored.items() if key not in match.unused}
        used |= {match.keys[name]: tensor for name, tensor in four_bit.items() if name in match.keys}
        weights = _loaded_by_transformers(whole.model, used, files) | four_bit
    else:
        weights = _checked_weights(match.found | four_bit, whole.model, files)
    return whole.split(weights)


def file_details(files: str, config: Any) -> FileDetails:
    """Return what an export takes from a model's files. This never loads the model."""
    whole, _, match = _open(files, config)
    _, tower_names = whole.split(match.keys)
    return FileDetails(carried_tensors(match.unused, whole.model, files), tower_names)


def _open(files: str, config: Any) -> tuple[WholeModel, Weights, _Match]:
    """Return the model that the files hold, their tensors, and how the two fit."""
    paths = weight_files(files)
    if not paths:
        raise UserError(f"{files} has no weights: no model.safetensors, pytorch_model.bin or shards of either")
    stored = dequantized(read_tensors(paths), quantization_of(stored_config(files)))
    whole = WholeModel(config)
    match = _match(whole.model, stored)
    if whole.has_towers:
        text_match = _match(whole.trained, stored)
        if len(text_match.unused) <= len(match.unused):  # the files hold the language model alone
            return WholeModel(config, with_towers=False), stored, text_match
    return whole, stored, match


def _four_bit_weights(found: Weights, model: Any) -> Weights:
    """Return the weights that are stored in 4 bits. The files have those as [outputs, inputs], also for GPT-2."""
    weights: Weights = {}
    for name, tensor in found.items():
        if isinstance(tensor, FourBitTensor):
            is_transposed = isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D)
            weights[name] = tensor.transposed() if is_transposed else tensor
    return weights


def _checked_weights(found: Weights, model: Any, files: str) -> Weights:
    """Return each of the model's weights, and refuse any that is missing or has the wrong shape.

    A tied weight may be stored under any of its names, or under several if their values agree.
    """
    aliases = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        aliases[id(tensor)].append(name)
    weights = {}
    for names in aliases.values():
        present = [name for name in names if name in found]
        for other in present[1:]:
            if not are_equal(found[present[0]], found[other]):
                raise UserError(
                    f"the config.json in {files} ties {other} to {present[0]}, and the files hold different values "
                    "for them. Set tie_word_embeddings to false there."
                )
        if present:
            weights[names[0]] = found[present[0]]
    shapes = shapes_of(model)
    if missing := [name for name in shapes if name not in weights]:
        raise UserError(f"{files} has no weights for {some_of(missing)}")
    for name, shape in shapes.items():
        if weights[name].shape != shape:
            raise UserError(
                f"{name} has the shape {list(weights[name].shape)} in {files}, and {list(shape)} by its config.json"
            )
    return weights


def _loaded_by_transformers(model: Any, stored: Weights, files: str) -> Weights:
    """Have transformers convert the stored tensors. This holds the whole model in memory, in fp32."""
    loaded, report = type(model).from_pretrained(
        None,
        config=model.config,
        state_dict={key: tensor.whole() for key, tensor in stored.items()},
        dtype=torch.float32,
        use_kernels=False,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise UserError(f"{files} has no weights for {some_of(list(report['missing_keys']))}")
    found = {name: LazyTensor.of(tensor) for name, tensor in named_weights(loaded).items()}
    return _checked_weights(found, model, files)


def _match(model: Any, stored: Weights) -> _Match:
    """Find the model's weight that each stored tensor belongs to, by transformers' own rules for renaming."""
    conversions = [*get_model_conversion_mapping(model), *family_of(model.config).file_conversions()]
    state = model.state_dict()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    match = _Match()
    # The tensors that are combined into one weight: by that weight's name, and then by the pattern that they match.
    stacks: dict[str, dict[str, list[LazyTensor]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:  # it has its name in memory already
            name = key
            pattern = None
        if name not in state:
            match.unused[key] = stored[key]
        elif pattern is not None:
            stacks[name][pattern].append(stored[key])
        elif name not in match.found:
            match.found[name] = stored[key]
            match.keys[name] = key
        elif not are_equal(match.found[name], stored[key]):
            raise UserError(f"the model's files hold two different tensors for {name}, one of them as {key}")
    for name, sources in stacks.items():
        converter = next(each for each in converters if sources.keys() & each.source_patterns)
        if not can_be_lazy(converter):
            match.needs_transformers = True
            continue
        projections = [sources[pattern] for pattern in converter.source_patterns]
        num_experts = len(projections[0])
        if all(len(experts) == num_experts for experts in projections):  # or else the weight is reported as missing
            match.found[name] = converted(converter, projections, tuple(state[name].shape))
    return match
