"""From a checkpoint to a folder that transformers and vLLM load, a file at a time."""

import json
import math
import re
import shutil
import tempfile
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from nemo_rl.checkpoint.shards import Weights
from nemo_rl.checkpoint.store import find_checkpoint
from nemo_rl.errors import UserError
from nemo_rl.models import frozen_adapter
from nemo_rl.models.huggingface import (
    load_generation_config,
    load_model_config,
    named_weights,
    skeleton,
    vocabulary_weights,
)
from nemo_rl.models.lora import Lora
from nemo_rl.models.origin import locate, pin
from nemo_rl.models.precision import DTYPES
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.tokenizer import load_processor, load_tokenizer
from nemo_rl.models.weights import open_model, open_role
from nemo_rl.remote import is_url

FILE_BYTES = 1 << 30  # unless one layer is larger


def export(checkpoint: str | Path, out: str | Path, precision: str = "fp32", *, adapter: bool = False) -> Path:
    """Write a checkpoint's model, tokenizer and chat template to `out`, which must be new or empty.

    LoRA is merged in, unless `adapter` asks for peft's format. The default is fp32 because rounding to bf16 can undo
    the small updates of RL.
    """
    if precision not in DTYPES:
        raise UserError(f"precision: choose from {', '.join(DTYPES)}, not {precision!r}")
    name, out = str(checkpoint), Path(out).expanduser()
    found = locate(pin(name, "export")).checkpoint if is_url(name) else find_checkpoint(Path(name).expanduser()).folder
    if not found:
        raise UserError(f"there is no checkpoint in {name}")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder")
    source = found / "policy"
    if adapter and not Recipe.load(source).lora.rank:
        raise UserError(f"{found} has no adapter: it was trained with policy.lora.rank=0")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
            partial = Path(scratch, "model")
            (weights, lora), dtype = open_role(source), DTYPES[precision]
            if lora and adapter:
                _write_adapter(weights, lora, source, partial, out, dtype)
            else:
                _write_model(lora.freeze(weights) if lora else weights, str(source / "huggingface"), partial, dtype)
            partial.replace(out)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {out}: {error}") from error
    return out


def _write_model(weights: Weights, name: str, folder: Path, dtype: torch.dtype) -> None:
    """Write the plain model that computes the same, with the tokenizer and the configs of the model called `name`."""
    tokenizer = load_tokenizer(name, "export")
    tokenizer.save_pretrained(folder)
    if processor := load_processor(name, "export", {}):
        processor.save(folder, tokenizer)
    config = load_model_config(name)
    model = skeleton(config)
    weights = frozen_adapter.merged(weights, model)
    config.dtype, config.architectures = dtype, [type(model).__name__]
    config.save_pretrained(folder)
    if model.can_generate():
        load_generation_config(name, config).save_pretrained(folder)
    groups, index, size = _in_files(weights, dtype), dict[str, str](), 0
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else "model.safetensors"
        sizes = _write_file(model, {name: weights[name] for name in names}, folder / file, dtype)
        index, size = index | dict.fromkeys(sizes, file), size + sum(sizes.values())
    if len(groups) > 1:
        content = {"metadata": {"total_size": size}, "weight_map": index}
        (folder / "model.safetensors.index.json").write_text(json.dumps(content, indent=2))


def _write_file(model: Any, weights: Weights, path: Path, dtype: torch.dtype) -> dict[str, int]:
    """Return the size of each tensor by its name in the file, where a model's experts, for one, are apart."""
    own = named_weights(model)
    kinds = {name: dtype if isinstance(own[name], nn.Parameter) else own[name].dtype for name in weights}
    tensors = revert_weight_conversion(model, {name: w.whole().to(kinds[name]) for name, w in weights.items()})
    _save(tensors, path)
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def _in_files(weights: Weights, dtype: torch.dtype) -> list[list[str]]:
    """A layer stays in one file, because transformers may join its tensors."""
    groups: list[list[str]] = []
    room = 0
    for _, layer in groupby(weights, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        names = list(layer)
        size = sum(math.prod(weights[name].shape) for name in names) * dtype.itemsize
        if size > room:
            groups.append([])
            room = FILE_BYTES
        groups[-1] += names
        room -= size
    return groups


def _write_adapter(weights: Weights, lora: Lora, source: Path, folder: Path, out: Path, dtype: torch.dtype) -> None:
    """In peft's format. With new tokens it holds the whole embeddings."""
    # With a config.json, transformers would take the folder for a whole model.
    shutil.copytree(source / "huggingface", folder, ignore=shutil.ignore_patterns(".*", "config.json"))
    recipe = lora.recipe
    origin = locate(recipe.name)
    if origin.checkpoint or origin.base or is_url(recipe.name):  # only we could load that, so the base goes along
        _write_model(open_model(recipe.name, recipe.key), recipe.name, folder / "base_model", dtype)
        base = {"base_model_name_or_path": str(out.resolve() / "base_model")}
    elif origin.on_hub:
        repository, _, commit = origin.on_hub.partition("@")
        base = {"base_model_name_or_path": repository, "revision": commit}
    else:
        base = {"base_model_name_or_path": recipe.name}
    kind = {"task_type": "SEQ_CLS", "modules_to_save": ["score"]} if recipe.head == "scalar" else {}
    lora.peft_config(**base, **{"task_type": "CAUSAL_LM"} | kind).save_pretrained(folder)
    kept = {name: weights[name] for name in lora.shapes if not name.endswith(".rows")}
    if lora.tokens:
        frozen = lora.freeze(weights)
        kept |= {name: frozen[name] for name in vocabulary_weights(skeleton(recipe.config()))}
    tensors = {f"base_model.model.{name}": weight.whole().to(dtype) for name, weight in kept.items()}
    _save(tensors, folder / "adapter_model.safetensors")


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
