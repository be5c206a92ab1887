"""What a model's name stands for: a Hub id, or the path or URL of a model, an adapter, a checkpoint or a run."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from nemo_rl.checkpoint.mirror import newest_at
from nemo_rl.checkpoint.store import FOR_TRAINING, MANIFEST, Checkpoint, find_checkpoint, read_manifest
from nemo_rl.checkpoint.verification import check_model
from nemo_rl.errors import UserError
from nemo_rl.remote import fetch, is_url, list_files

_SAMPLES, _SAMPLE_BYTES = 64, 4096  # of each file of weights


@dataclass(frozen=True)
class Origin:
    files: str  # for transformers: a Hub id or a local folder
    checkpoint: Path | None = None
    base: str | None = None  # where `files` is a peft adapter

    @property
    def architecture(self) -> str:
        """Where the model's config is."""
        return locate(self.base).architecture if self.base else self.files


@contextmanager
def loading(key: str, name: str) -> Iterator[None]:
    """Report a failure to load `name` as the user's mistake in `key`."""
    transformers_logging.disable_progress_bar()
    try:
        yield
    except UserError as error:
        raise UserError(f"{key}: {str(error).removeprefix(f'{key}: ')}") from error
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"{key}: cannot load {name!r} from a folder or from the Hub: {error}") from error


def pin(name: str, key: str) -> str:
    """A name that means the same from any folder, and after an earlier stage has gone on: a run's newest checkpoint."""
    with loading(key, name):
        if is_url(name):
            _download.cache_clear()
            return newest_at(name)
        path = Path(name).expanduser()
        if not path.is_dir():
            if name.startswith(("/", ".", "~")) or name.count("/") > 1:
                raise UserError(f"there is no folder {name}")
            return name
        is_model = any((path / file).exists() for file in ("config.json", "adapter_config.json"))
        is_ours = any(any(path.glob(pattern)) for pattern in (MANIFEST, "run.json", "step_*", "checkpoints"))
        return str((find_checkpoint(path, check=check_model).folder if is_ours and not is_model else path).resolve())


def locate(pinned: str) -> Origin:
    files = str(_download(pinned)) if is_url(pinned) else pinned
    if files.startswith("/") and not Path(files).is_dir():
        raise UserError(f"there is no folder {files}")
    if Path(files, MANIFEST).exists():
        return Origin(f"{files}/policy/huggingface", checkpoint=Path(files))
    adapter = find_file(files, "adapter_config.json")
    if not adapter or any(Path(files).glob("model*.safetensors")):
        return Origin(files)
    return Origin(files, base=json.loads(Path(adapter).read_bytes())["base_model_name_or_path"])


def find_file(files: str, name: str) -> str | None:
    """A local copy of a file that a folder or a Hub model may have."""
    if Path(files).is_dir():
        return str(Path(files, name)) if Path(files, name).exists() else None
    return _find_on_hub(files, name)


def identity(pinned: str) -> str:
    """Tells a model from another that has taken its place."""
    origin, digest = locate(pinned), hashlib.blake2b(digest_size=8)
    if origin.checkpoint:
        manifest = read_manifest(origin.checkpoint)
        return f"step {manifest['step']} of run {manifest['state']['run_id']}"
    for path in sorted(Path(origin.files).glob("*.safetensors")):
        with path.open("rb") as file:
            for part in range(_SAMPLES):
                file.seek(path.stat().st_size * part // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return f"weights {digest.hexdigest()}" if Path(origin.files).is_dir() else pinned


@lru_cache
def _find_on_hub(model: str, name: str) -> str | None:
    return cached_file(
        model, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


@lru_cache
def _download(url: str) -> Path:
    unneeded = tuple(f"{url}/{prefix}" for prefix in FOR_TRAINING)
    folder = fetch(url, [file for file in list_files(url) if not file.startswith(unneeded)])
    if (folder / MANIFEST).exists():
        Checkpoint.open(folder, FOR_TRAINING)
    return folder
