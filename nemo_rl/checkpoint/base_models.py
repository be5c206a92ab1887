"""Finding and downloading the copies of base models that a run keeps beside its checkpoints.

A run copies a model that it will need again, such as the base under a LoRA adapter. `models/copies.py` makes the
copies. Each is named by a hash of its files, so one that is already there never has to be transferred again.
"""

import re
import tempfile
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.remote import download_folder, exists

COPIES = "base_models"  # the folder of copies, beside a run's checkpoints
COPY_NOTE = "copy_of.json"  # a file in each copy. It is uploaded last, so a copy without it is incomplete


def copies_needed(state: Mapping[str, Any], keys: Container[str] | None = None) -> list[str]:
    """Return the names of the copies that a checkpoint's state refers to. `keys` limits them to some of its models."""
    names = set()
    for key, model in state.get("models", {}).items():
        if keys is None or key in keys:
            names.update(model.get("copies", ()))
    # The names become paths, so nothing but a hash is accepted.
    return sorted(name for name in names if re.fullmatch(r"[0-9a-f]+", name))


def download_copies(checkpoint_url: str, names: list[str], beside: Path) -> None:
    """Download a remote checkpoint's copies of base models, and put them next to its local folder, `beside`."""
    for name in names:
        target = beside.parent / COPIES / name
        if target.exists():
            continue
        source = _remote_copy(checkpoint_url, name)
        if source is None:
            continue
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial_", dir=target.parent) as scratch:
                partial = Path(scratch, name)
                download_folder(source, partial)
                _move_unless_there(partial, target)
        except OSError as error:
            raise UserError(f"cannot download {source} to {target}: {error}") from error


def _remote_copy(checkpoint_url: str, name: str) -> str | None:
    """Return a copy's URL, or None if the checkpoint was uploaded without it and so needs the original model."""
    # Drop the checkpoint's own folder from the URL, and the `replaced_*` folder above it if it was set aside.
    folder = re.sub(r"(/replaced_\w+)?/[^/]+$", "", checkpoint_url)
    url = f"{folder}/{COPIES}/{name}"
    return url if exists(f"{url}/{COPY_NOTE}") else None


def _move_unless_there(source: Path, target: Path) -> None:
    """Rename a folder. It is no error if another process has downloaded `target` in the meantime."""
    try:
        source.rename(target)
    except OSError:
        if not target.exists():
            raise
