"""What a model's name stands for: a Hub id, or the path or URL of a model, an adapter, a checkpoint or a run."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError
from transformers.utils import logging as transformers_logging

from nemo_rl.checkpoint.base_models import copies_needed, download_copies
from nemo_rl.checkpoint.mirror import newest_at
from nemo_rl.checkpoint.store import FOR_TRAINING, MANIFEST, Checkpoint, find_checkpoint, read_manifest
from nemo_rl.checkpoint.verification import check_model
from nemo_rl.config.objects import is_reference
from nemo_rl.errors import UserError
from nemo_rl.models import hub
from nemo_rl.models.loaded import is_temporary, save_object
from nemo_rl.models.names import ON_BASE, parts_of
from nemo_rl.remote import fetch, is_url, list_files

_SAMPLES = 64  # the number of pieces that are hashed of each file of weights
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class Origin:
    """Where a model's files are, and what kind of model they hold.

    Attributes:
        files: A local folder that transformers can read. A Hub model's has its weights only after `fetch_weights`.
        checkpoint: The checkpoint's folder, if the model is a checkpoint of this library.
        base: The name of the base model, if `files` holds a peft adapter.
        on_hub: `ORG/MODEL@COMMIT`, if the model is from the Hub.
    """

    files: str
    checkpoint: Path | None = None
    base: str | None = None
    on_hub: str | None = None

    @property
    def architecture(self) -> str:
        """The folder with the model's `config.json`, which for an adapter is its base's."""
        return locate(self.base).architecture if self.base else self.files

    @property
    def folder(self) -> Path:
        """The folder that holds all of the model's files."""
        return self.checkpoint or Path(self.files)

    def has(self, file: str) -> bool:
        return Path(self.files, file).exists()


@contextmanager
def loading(key: str, name: str) -> Iterator[None]:
    """Report a failure to load `name` as the user's mistake in `key`."""
    transformers_logging.disable_progress_bar()
    try:
        yield
    except UserError as error:
        message = _naming_originals(str(error).removeprefix(f"{key}: "), name)
        raise UserError(f"{key}: {message}") from error
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"{key}: cannot load {parts_of(name)[0].name!r} from a folder or from the Hub: {error}"
        ) from error


def _naming_originals(message: str, pinned: str) -> str:
    """Where a message names the run's copy of a model, add which of the user's folders that is a copy of."""
    for part in parts_of(pinned):
        note = f" ({part.copy} is the run's copy of {part.name}.)"
        if part.copy and str(part.copy) in message and note not in message:
            message += note
    return message


def pin(name: str, key: str) -> str:
    """Return a name that means the same model on every worker, from any folder and at any later time.

    A Hub model gets its commit, a run stands for its newest checkpoint, and a peft adapter gets its pinned base.
    A model or tokenizer that was given as an object is saved to a folder.
    """
    with loading(key, name):
        if is_reference(name):
            return save_object(name, key, find_files=lambda other: Path(locate(pin(other, key)).files))
        pinned = _pin_files(name)
        if base := locate(pinned).base:
            return f"{pinned}{ON_BASE}{pin(base, key)}"
        return pinned


def _pin_files(name: str) -> str:
    """Pin a URL, a path or a Hub id, without an adapter's base."""
    if is_url(name):
        _download.cache_clear()
        return newest_at(name)
    path = Path(name).expanduser()
    if not path.is_dir():
        if name.startswith(("/", ".", "~")) or hub.repository_of(name).count("/") > 1:
            raise UserError(f"there is no folder {name}")
        return hub.pin(name)
    is_model = any((path / file).exists() for file in ("config.json", "adapter_config.json"))
    is_run_or_checkpoint = any(any(path.glob(pattern)) for pattern in (MANIFEST, "run.json", "step_*", "checkpoints"))
    if is_run_or_checkpoint and not is_model:
        path = find_checkpoint(path, check=check_model).folder
    return str(path.resolve())


def locate(pinned: str) -> Origin:
    """Find a model's files. Of a Hub model, only the configs and the tokenizer are downloaded."""
    part = parts_of(pinned)[0]
    name, copy = part
    pinned_base = pinned.partition(ON_BASE)[2]
    on_hub = None
    if copy and copy.is_dir():
        folder = copy
    elif is_url(name):
        folder = _download(name)
    elif Path(name).is_dir():
        folder = Path(name)
    elif not part.is_on_hub:
        raise UserError(f"there is no folder {name}")
    else:
        on_hub = hub.pin(name)
        folder = hub.download_small_files(on_hub)
    return _origin_in(folder, on_hub, pinned_base)


def locate_configs(name: str) -> Origin:
    """Find the configs and the tokenizer of a model whose name is not pinned, and download no weights of any kind."""
    pinned = _pin_files(name)
    if is_url(pinned):
        files = [file for file in list_files(pinned) if any(map(PurePosixPath(file).match, hub.CONFIG_FILES))]
        return _origin_in(fetch(pinned, files))
    if Path(pinned).is_absolute():
        return _origin_in(Path(pinned))
    return _origin_in(hub.download_configs(pinned), on_hub=pinned)


def _origin_in(folder: Path, on_hub: str | None = None, pinned_base: str = "") -> Origin:
    """Tell from its files whether a folder holds a checkpoint, a whole model or an adapter."""
    if not on_hub and (folder / MANIFEST).exists():
        return Origin(f"{folder}/policy/huggingface", checkpoint=folder)
    has_a_whole_model = not on_hub and any(folder.glob("model*.safetensors"))
    if has_a_whole_model or not (folder / "adapter_config.json").exists():
        return Origin(str(folder), on_hub=on_hub)
    return Origin(str(folder), base=pinned_base or _base_of_adapter(folder), on_hub=on_hub)


def _base_of_adapter(folder: Path) -> str:
    """Return the name of the base model that a peft adapter's config gives."""
    options = json.loads((folder / "adapter_config.json").read_bytes())
    base = options.get("base_model_name_or_path")
    if not base:
        raise UserError(f"{folder / 'adapter_config.json'} names no base_model_name_or_path")
    if options.get("revision") and not Path(base).is_dir():
        return f"{base}@{options['revision']}"
    return base


def fetch_weights(origin: Origin) -> None:
    """Make sure that `origin.files` has the weights."""
    if origin.on_hub:
        hub.download_weights(origin.on_hub)


def unpinned(pinned: str) -> str:
    """Return a pinned name without its commit, its copy or its base."""
    part = parts_of(pinned)[0]
    if is_temporary(part.name):  # nothing may refer to that folder, which is deleted when the process ends
        return "<python model>"
    return hub.repository_of(part.name) if part.is_on_hub else part.name


def identity(pinned: str) -> str:
    """Return a short description of a model, which differs if another model has taken its place.

    For a Hub model it is only the id, because a checkpoint records the commit separately.
    """
    origin = locate(pinned)
    if origin.on_hub:
        return unpinned(pinned)
    if origin.checkpoint:
        manifest = read_manifest(origin.checkpoint)
        return f"step {manifest['step']} of run {manifest['state']['run_id']}"
    digest = hashlib.blake2b(digest_size=8)
    for path in sorted(Path(origin.files).glob("*.safetensors")):
        digest.update(sampled_bytes(path))
    return f"weights {digest.hexdigest()}"


def sampled_bytes(path: Path) -> bytes:
    """Read evenly spaced pieces of a file that is too large to hash at every start."""
    pieces = []
    with path.open("rb") as file:
        for part in range(_SAMPLES):
            file.seek(path.stat().st_size * part // _SAMPLES)
            pieces.append(file.read(_SAMPLE_BYTES))
    return b"".join(pieces)


@lru_cache
def _download(url: str) -> Path:
    """Download a model or a checkpoint from a URL. A checkpoint comes with its bases, and without its optimizer."""
    unneeded = tuple(f"{url}/{prefix}" for prefix in FOR_TRAINING)
    folder = fetch(url, [file for file in list_files(url) if not file.startswith(unneeded)])
    if (folder / MANIFEST).exists():
        state = Checkpoint.open(folder, FOR_TRAINING).state
        download_copies(url, copies_needed(state, ["policy.model_name"]), beside=folder)
    return folder
