"""A folder of `step_N` checkpoints, each of which is whole or not there."""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.errors import RunError, UserError

log = logging.getLogger("nemo_rl")

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"


class DamagedCheckpoint(UserError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    state: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        try:
            manifest = read_manifest(folder)
            for name, size in manifest["files"].items():
                if (folder / name).stat().st_size != size:
                    raise ValueError(f"{name} should have {size} bytes")
            return cls(folder, manifest["step"], manifest["state"])
        except (OSError, ValueError, KeyError) as error:
            raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: {error}") from error


class CheckpointStore:
    def __init__(self, folder: Path, keep_last: int | None = None) -> None:
        self._folder = folder
        self._keep_last = keep_last

    def steps(self) -> list[Path]:
        """The `step_N` folders, oldest first, whole or not."""
        found = [path for path in self._folder.glob("step_*") if re.fullmatch(r"step_[0-9]+", path.name)]
        return sorted((path for path in found if path.is_dir()), key=step_of)

    def newest(self) -> Checkpoint | None:
        for folder in reversed(self.steps()):
            try:
                return Checkpoint.open(folder)
            except DamagedCheckpoint as error:
                log.warning("%s. It is passed over.", error)
        return None

    @contextmanager
    def write(self, step: int, state: dict[str, Any]) -> Iterator[Path]:
        """A folder to fill. It gets its name only once it is whole and on the disk, and only then do old ones go."""
        partial = self._folder / ".partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            yield partial
            files = {str(p.relative_to(partial)): p.stat().st_size for p in partial.rglob("*") if p.is_file()}
            manifest = {"format_version": FORMAT_VERSION, "step": step, "state": state, "files": files}
            (partial / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
            for path in [*partial.rglob("*"), partial]:
                _flush(path)
            partial.rename(self._folder / f"step_{step}")
            _flush(self._folder)
        except OSError as error:
            raise RunError(f"cannot save step {step} in {self._folder}: {error}") from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        ours = [folder for folder in self.steps() if (folder / MANIFEST).exists()]
        for old in ours[: -self._keep_last] if self._keep_last else ():
            shutil.rmtree(old.rename(partial))


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer release (format {manifest['format_version']})")
    return manifest


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


def find_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint at `path`, or the newest in the checkpoint folder or run folder there."""
    if (path / MANIFEST).exists():
        return Checkpoint.open(path)
    if checkpoint := CheckpointStore(path).newest() or CheckpointStore(path / "checkpoints").newest():
        return checkpoint
    raise UserError(f"there is no checkpoint in {path}")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
