"""Models and tokenizers that were given as objects.

Workers and engines load a model from files, so the object is saved to a temporary folder, and from there on it is a
local model like any other. A training run links those files into its `base_models`. The temporary folder lasts as
long as the config that holds the object.
"""

import copy
import json
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from filelock import FileLock, Timeout
from safetensors.torch import save_file

from nemo_rl.config import objects
from nemo_rl.config.objects import PythonObject
from nemo_rl.errors import UserError
from nemo_rl.models.loaded_peft import LoadedAdapter, split_off_adapter
from nemo_rl.models.names import ON_BASE
from nemo_rl.remote import cache_folder

FindFiles = Callable[[str], Path]  # from a model's name to the folder with its tokenizer's files

_CACHE_NAME = "loaded_models"
_LOCK = "in_use.lock"
_PROCESSOR_FILES = ("*processor_config.json",)
_TOKENIZER_FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "*.model", "*.tiktoken"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)

_folders: weakref.WeakKeyDictionary[PythonObject, Path] = weakref.WeakKeyDictionary()


def save_object(reference: str, key: str, find_files: FindFiles) -> str:
    """Save the model or tokenizer at the config's `key` as it is now, and return its pinned name."""
    given = objects.resolve(reference)
    if given.kind not in ("model", "tokenizer"):
        raise UserError(f"{objects.readable(reference)} is not a model or a tokenizer")
    parent = _folder_of(given)
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        partial = Path(scratch, "model")
        partial.mkdir()
        if given.kind == "tokenizer":
            _save_tokenizer(given.value, partial)
            return str(_move_into_place(partial, parent / _hash_files(partial)))

        model, adapter = split_off_adapter(given.value)
        _add_tokenizer(given, partial, key, find_files)
        base = _save_model(model, partial, parent)
        if adapter is None:
            return str(base)
        adapter_folder = _save_adapter(adapter, Path(scratch, "adapter"), parent)
        return f"{adapter_folder}{ON_BASE}{base}"


def is_temporary(name: str) -> bool:
    """Return whether a path is one that `save_object` made, in this process or in an earlier one."""
    return f"/nemo_rl/{_CACHE_NAME}/" in name


def _folder_of(given: PythonObject) -> Path:
    """Return the object's folder. It is in the Hugging Face cache, because /tmp is often small or in memory."""
    if given not in _folders:
        parent = cache_folder(_CACHE_NAME).expanduser().absolute()
        parent.mkdir(parents=True, exist_ok=True)
        with FileLock(parent / _LOCK):
            _remove_abandoned(parent)
            folder = Path(tempfile.mkdtemp(dir=parent))
            lock = FileLock(folder / _LOCK, thread_local=False)
            lock.acquire()
        weakref.finalize(given, _remove, folder, lock)
        _folders[given] = folder
    return _folders[given]


def _remove(folder: Path, lock: FileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()


def _remove_abandoned(parent: Path) -> None:
    """Remove the folders of processes that were killed. A living process holds its folder's lock."""
    for folder in parent.iterdir():
        if folder.is_dir():
            with suppress(Timeout, OSError), FileLock(folder / _LOCK, timeout=0):
                shutil.rmtree(folder, ignore_errors=True)


def _move_into_place(partial: Path, target: Path) -> Path:
    """Rename `partial` to `target`, and return `target`. That is named by a hash, so one that exists is the same."""
    if not target.exists():
        partial.rename(target)
    return target


def _save_model(model: Any, partial: Path, parent: Path) -> Path:
    """Add the model to the tokenizer's files in `partial`, and return its folder in `parent`.

    The folder is named by a hash of its contents, so a model that has not changed is not written twice.
    """
    weights_hash = _hash_tensors(model.state_dict())
    settings = [model.config.to_json_string(), str(getattr(model, "generation_config", None))]
    contents = json.dumps([weights_hash, _hash_files(partial), settings])
    target = parent / xxhash.xxh3_64_hexdigest(contents.encode())
    if target.exists():
        return target
    if generation := getattr(model, "generation_config", None):
        # transformers refuses to save sampling settings that contradict each other. A run reads only the token ids.
        ids = {name: getattr(generation, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        model.generation_config = type(generation)(**ids)
    model.save_pretrained(partial)
    # A resumed run compares config.json whole and the weights only by samples, which could miss an edit of one layer.
    # transformers overwrites this entry when it loads the model.
    config = json.loads((partial / "config.json").read_bytes()) | {"_name_or_path": f"weights {weights_hash}"}
    (partial / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")
    return _move_into_place(partial, target)


def _save_adapter(adapter: LoadedAdapter, partial: Path, parent: Path) -> Path:
    """Write the adapter in peft's format, and return its folder in `parent`."""
    # The pinned name says where the base is. A temporary path here would make every process's adapter look different.
    placeholder = f"base of weights {_hash_tensors(adapter.tensors)}"
    config = adapter.config | {"base_model_name_or_path": placeholder, "revision": None}
    partial.mkdir()
    text = json.dumps(config, indent=2, sort_keys=True, default=sorted)  # peft keeps `target_modules` as a set
    (partial / "adapter_config.json").write_text(text, encoding="utf-8")
    save_file(adapter.tensors, partial / "adapter_model.safetensors", metadata={"format": "pt"})
    return _move_into_place(partial, parent / xxhash.xxh3_64_hexdigest(text.encode()))


def _add_tokenizer(given: PythonObject, folder: Path, key: str, find_files: FindFiles) -> None:
    """Put the model's tokenizer in its folder, and the settings of its processor if it has one.

    The policy's is the one in `policy.tokenizer_name`. Otherwise it is the one that the model was loaded beside.
    """
    candidates = []
    if given.value.config.name_or_path:
        with suppress(UserError):  # the folder may be gone, which matters only if no other tokenizer is given
            candidates.append(find_files(given.value.config.name_or_path))
            _copy_files(candidates[0], _PROCESSOR_FILES, folder)
    # A critic and a teacher read the policy's tokens. A reward model has a vocabulary of its own.
    if given.tokenizer_name and not key.endswith(".reward"):
        policy_tokenizer = find_files(given.tokenizer_name)
        if key == "policy.model_name":
            candidates.insert(0, policy_tokenizer)
        else:
            candidates.append(policy_tokenizer)
    for source in candidates:
        if any((source / name).exists() for name in ("tokenizer_config.json", "tokenizer.json")):
            _copy_files(source, _TOKENIZER_FILES + _PROCESSOR_FILES, folder)
            return
    if key.endswith(".reward"):
        raise UserError("the model was not loaded beside a tokenizer. Save both to a folder, and give model:FOLDER.")
    raise UserError("the model was not loaded beside a tokenizer. Give one in policy.tokenizer_name.")


def _copy_files(source: Path, patterns: tuple[str, ...], folder: Path) -> None:
    """Copy the files in `source` that match any of the patterns to the same places in `folder`."""
    for pattern in patterns:
        for file in source.glob(pattern):
            if file.is_file():
                target = folder / file.relative_to(source)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, target)


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Save a tokenizer or a processor, without changing the user's object."""
    tokenizer = copy.deepcopy(tokenizer)
    text_tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor has one inside
    # A fast tokenizer remembers the padding and truncation of its last call, and would save them.
    if backend := getattr(text_tokenizer, "backend_tokenizer", None):
        backend.no_padding()
        backend.no_truncation()
    tokenizer.save_pretrained(folder)


def _hash_tensors(tensors: Mapping[str, torch.Tensor]) -> str:
    """Hash the names, dtypes, shapes and all the values of some tensors."""
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def _hash_files(folder: Path) -> str:
    """Hash the names and contents of all the files in a folder."""
    digest = xxhash.xxh3_64()
    for file in sorted(folder.rglob("*")):
        if file.is_file():
            digest.update(file.name.encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()
