"""The tensors in the files of a Hugging Face model or a peft adapter, by the names that they have there."""

import json
import re
import zipfile
from functools import lru_cache
from pathlib import Path

import torch

from nemo_rl.checkpoint.shards import LazyTensor, Weights, box_at
from nemo_rl.checkpoint.tensors import SafetensorsReader
from nemo_rl.errors import UserError

# The usual names of the two layers that have a row for each token.
EMBEDDING = r"(?:embed_tokens|wte|embed_in|word_embeddings|tok_embeddings|backbone\.embeddings)"
HEAD = r"(?:lm_head|embed_out)"

_ROWS_PER_READ = 4096


def weight_files(folder: str) -> list[Path]:
    """Return the files that transformers would load. There are none if the folder has only a config so far."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        single = Path(folder, name)
        index = Path(folder, f"{name}.index.json")
        if single.exists():
            return [single]
        if index.exists():
            weight_map = json.loads(index.read_bytes())["weight_map"]
            shards = [Path(folder, shard) for shard in sorted(set(weight_map.values()))]
            if any(shard.exists() for shard in shards):
                return shards
    return []


def has_weights(folder: str) -> bool:
    """Return whether all of a model's files of weights are in the folder."""
    paths = weight_files(folder)
    return bool(paths) and all(path.exists() for path in paths)


def read_tensors(paths: list[Path]) -> Weights:
    """Open the files. A tensor's values are read only when they are asked for."""
    reader = SafetensorsReader()
    tensors: Weights = {}
    for path in paths:
        if path.suffix == ".safetensors":
            tensors |= reader.list(path)[0]
        else:
            pickled = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            tensors |= {name: LazyTensor.of(tensor) for name, tensor in pickled.items()}
    return tensors


def adapter_tensors(folder: str) -> Weights:
    """Open the tensors of the peft adapter in a folder."""
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        if Path(folder, name).exists():
            return read_tensors([Path(folder, name)])
    raise UserError(f"{folder} has no adapter_model.safetensors")


def dtype_of(tensor: LazyTensor) -> torch.dtype:
    """Return a lazy tensor's dtype, by reading one of its values."""
    return tensor.read(tuple(slice(0, 1) for _ in tensor.shape)).dtype


def are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    """Return whether two tensors have the same values. Only a few rows are in memory at a time."""
    if first.shape != second.shape:
        return False
    if not first.shape:
        return bool(first.whole() == second.whole())
    rows, *rest = first.shape
    for start in range(0, rows, _ROWS_PER_READ):
        box = (slice(start, min(start + _ROWS_PER_READ, rows)), *box_at([0] * len(rest), rest))
        if not torch.equal(first.read(box).float(), second.read(box).float()):
            return False
    return True


def has_own_head(folder: str) -> bool:
    """Return whether the files hold a head that differs from their embedding."""
    if not has_weights(folder):
        return False
    versions = tuple((path, path.stat().st_mtime_ns) for path in weight_files(folder))
    return _has_own_head(versions)


@lru_cache
def _has_own_head(versions: tuple[tuple[Path, int], ...]) -> bool:
    """Compare the head with the embedding. `versions` has each file with its time, so a changed file is read again."""
    tensors = read_tensors([path for path, _ in versions])
    heads = [name for name in tensors if re.search(rf"(^|\.){HEAD}\.weight$", name)]
    embeddings = [name for name in tensors if re.search(rf"(^|\.){EMBEDDING}\.weight$", name)]
    if not heads or not embeddings:
        return False
    head = tensors[min(heads, key=len)]  # any other belongs to a multi-token-prediction layer
    return not any(are_equal(head, tensors[name]) for name in embeddings)
