"""The weights in a Hugging Face model's files, by the names that they have in memory."""

import json
import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from nemo_rl.checkpoint.shards import Lazy, Weights, box_at
from nemo_rl.checkpoint.tensors import Files
from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import model_class, named_weights, shapes_of, skeleton

log = logging.getLogger("nemo_rl")

# Conversions that only put a file's tensors side by side: experts stacked, and then gate joined to up.
_STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def open_pretrained(files: str, config: Any) -> Weights:
    """Nothing is read yet, unless the files are in a form that only transformers can convert."""
    model = skeleton(config)
    found, shapes = _converted(model, _stored(Path(files))), shapes_of(model)
    is_plain = not getattr(config, "quantization_config", None)
    if is_plain and all(name in found and found[name].shape == shape for name, shape in shapes.items()):
        return {name: found[name] for name in shapes}
    loaded, report = model_class(config).from_pretrained(
        files, dtype=torch.float32, trust_remote_code=False, use_kernels=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{files} has no weights for {', '.join(missing[:5])}")
    log.warning("The files of %s cannot be read in parts, so every worker loads the whole model.", files)
    return in_memory(loaded)


def in_memory(model: Any) -> Weights:
    return {name: Lazy.of(tensor) for name, tensor in named_weights(model).items()}


def _stored(folder: Path) -> Weights:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        names = {"model.safetensors"}
    elif index.exists():
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    else:
        return {}
    reader = Files()
    return {key: tensor for name in sorted(names) for key, tensor in reader.list(folder / name)[0].items()}


def _converted(model: Any, stored: Weights) -> Weights:
    conversions, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    found: Weights = {}
    stacks: dict[str, dict[str, list[Lazy]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if pattern is None:
            found[name] = stored[key]
        else:
            stacks[name][pattern].append(stored[key])
    for name, sources in stacks.items():
        converter = next(each for each in converters if sources.keys() & each.source_patterns)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps in _STACKING and len({len(sources[pattern]) for pattern in converter.source_patterns}) == 1:
            found[name] = _stacked([sources[pattern] for pattern in converter.source_patterns])
    return found


def _stacked(kinds: list[list[Lazy]]) -> Lazy:
    rows, *rest = size = kinds[0][0].shape
    pieces = [
        (box_at([expert, order * rows] + [0] * len(rest), [1, *size]), tensor)
        for order, kind in enumerate(kinds)
        for expert, tensor in enumerate(kind)
    ]
    return Lazy.joined([len(kinds[0]), len(kinds) * rows, *rest], pieces)
