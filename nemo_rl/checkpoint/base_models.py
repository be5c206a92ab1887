"""Where a run's copies of its first models lie, and how they come back from remote storage.

A copy's name is a hash of its files, so one that is there already never needs to be sent again.
"""

import re
import tempfile
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.remote import download_folder, exists

COPIES = "base_models"  # the folder, beside a run's checkpoints
COPY_NOTE = "copy_of.json"  # in each copy. It is uploaded last, so a copy without it does not count


def copies_needed(state: Mapping[str, Any], keys: Container[str] | None = None) -> list[str]:
    """List the copies that a checkpoint with this state relies on: for the models of these keys, or else for all."""
    models = [model for key, model in state.get("models", {}).items() if keys is None or key in keys]
    names = {name for model in models for name in model.get("copies", ())}
    return sorted(name for name in names if re.fullmatch(r"[0-9a-f]+", name))


def download_copies(checkpoint_url: str, names: list[str], beside: Path) -> None:
    """Put the copies that lie with a remote checkpoint beside its local folder, as they lie beside a run's own."""
    for name in names:
        target = beside.parent / COPIES / name
        if target.exists() or not (source := _remote_copy(checkpoint_url, name)):
            continue
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial_", dir=target.parent) as scratch:
                download_folder(source, Path(scratch, name))
                _move_unless_there(Path(scratch, name), target)
        except OSError as error:
            raise UserError(f"cannot download {source} to {target}: {error}") from error


def _remote_copy(checkpoint_url: str, name: str) -> str | None:
    """Return a copy's URL. A checkpoint that was copied there on its own has none, and relies on the original."""
    folder = re.sub(r"(/replaced_\w+)?/[^/]+$", "", checkpoint_url)
    url = f"{folder}/{COPIES}/{name}"
    return url if exists(f"{url}/{COPY_NOTE}") else None


def _move_unless_there(source: Path, target: Path) -> None:
    try:
        source.rename(target)
    except OSError:
        if not target.exists():  # else another process has fetched it meanwhile
            raise
