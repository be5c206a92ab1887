"""Checkpoints on disk, as `step_N` folders.

A checkpoint is written under a temporary name and renamed once it is complete, so a kill never leaves half of one. Its
manifest lists each file's size and checksum, so later damage is noticed too.
"""

import json
import logging
import re
import shutil
import uuid
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash
import yaml

from nemo_rl.checkpoint.files import Checksums, checksums, flush, seal
from nemo_rl.errors import RunError, UserError

log = logging.getLogger("nemo_rl")

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
# The prefixes of the files that only further training needs. Loading the model does not read them.
FOR_TRAINING = ("policy/optimizer/", "critic/", "reference")

# Called by `Checkpoint.open` in place of reading the shard files. It raises `DamagedCheckpoint` to reject a checkpoint.
Check = Callable[["Checkpoint"], None]


class DamagedCheckpoint(UserError):
    """A checkpoint lacks a file, or has one that has changed since it was written."""


@dataclass(frozen=True)
class Checkpoint:
    """One saved step of a run.

    Attributes:
        folder: Where it is on the disk.
        step: The step after which it was saved.
        state: The run's state other than tensors, from the manifest.
        files: The paths of its files relative to `folder`, without the manifest.
        unverified: The expected checksums of the shard files that have not been read yet.
    """

    folder: Path
    step: int
    state: dict[str, Any]
    files: tuple[str, ...]
    unverified: dict[str, str] = field(default_factory=dict)

    @classmethod
    def open(cls, folder: Path, unread: tuple[str, ...] = (), check: Check | None = None) -> "Checkpoint":
        """Read the checkpoint in a folder, and verify the size and the checksum of its files.

        Args:
            folder: The checkpoint's own folder.
            unread: Files whose names start with one of these prefixes are not verified, and may be missing.
            check: If given, it is called in place of reading the shard files, which are nearly all of the bytes. The
                caller must then have them verified before it uses them.
        """
        try:
            manifest = read_manifest(folder)
            _verify_sizes(folder, manifest["files"], unread)
            shard_checksums = {}
            other_checksums = {}
            for name, checksum in manifest["checksums"].items():
                if name.startswith(unread):
                    continue
                if Path(name).match("rank_*.safetensors"):
                    shard_checksums[name] = checksum
                else:
                    other_checksums[name] = checksum
            files = tuple(manifest["files"])
            checkpoint = cls(folder, manifest["step"], manifest["state"], files, unverified=shard_checksums)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: {error}") from error
        checkpoint._verify_checksums(other_checksums)
        if check:
            check(checkpoint)
            return checkpoint
        checkpoint.verify_shards()
        return replace(checkpoint, unverified={})

    def options(self) -> dict[str, Any]:
        """Return the config of the run that saved it."""
        return yaml.safe_load((self.folder / "config.yaml").read_bytes())

    def verify_shards(self, found: Mapping[Path, str | OSError] | None = None) -> None:
        """Verify the shard files that `open` did not read. Pass `found` if workers have computed their checksums."""
        self._verify_checksums(self.unverified, found)

    def _verify_checksums(self, expected: dict[str, str], found: Mapping[Path, str | OSError] | None = None) -> None:
        paths = {name: self.folder.absolute() / name for name in expected}
        if found is None:
            found = checksums(list(paths.values()))
        for name, path in paths.items():
            actual = found[path]
            if actual == expected[name]:
                continue
            cause = actual if isinstance(actual, OSError) else _wrong_checksum(name)
            raise DamagedCheckpoint(f"{self.folder} is not a whole checkpoint: {cause}") from cause


class CheckpointStore:
    """A folder of checkpoints. To save one, write its files inside `staging`, and then call `commit`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        """Return the folder of a step's checkpoint, which may not exist."""
        return self.folder / f"step_{step}"

    def steps(self) -> list[Path]:
        """Return all `step_N` folders, oldest first, including damaged ones."""
        found = [path for path in self.folder.glob("step_*") if re.fullmatch(r"step_[0-9]+", path.name)]
        return sorted((path for path in found if path.is_dir()), key=step_of)

    def written(self) -> list[int]:
        """Return the steps that have a manifest, oldest first. A `step_N` folder without one is not ours."""
        return [step_of(folder) for folder in self.steps() if (folder / MANIFEST).exists()]

    def newest(self, unread: tuple[str, ...] = (), check: Check | None = None) -> Checkpoint | None:
        """Return the newest checkpoint that is not damaged, with a warning for each newer one that is."""
        for folder in reversed(self.steps()):
            try:
                return Checkpoint.open(folder, unread, check)
            except DamagedCheckpoint as error:
                log.warning("%s. Skipping this checkpoint.", error)
        return None

    @contextmanager
    def staging(self, step: int) -> Iterator[Path]:
        """Yield a temporary folder for a checkpoint's files. It is deleted unless the block commits it.

        Its name is new each time, so a worker that was given up for lost cannot wake up and write into it.
        """
        for leftover in self.folder.glob(".partial*"):
            if re.fullmatch(r"\.partial(_[0-9a-f]{8})?", leftover.name):
                shutil.rmtree(leftover, ignore_errors=True)
        partial = self._temporary_path()
        try:
            partial.mkdir(parents=True)
            yield partial
        except OSError as error:
            raise RunError(f"cannot save step {step} in {self.folder}: {error}") from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def commit(self, partial: Path, step: int, state: dict[str, Any], sealed: Checksums) -> Checkpoint:
        """Write a staged checkpoint's manifest, flush everything to the disk, and rename the folder to `step_N`.

        Args:
            partial: The folder from `staging`.
            step: The step that it holds.
            state: The run's state, to be stored in the manifest as JSON.
            sealed: The checksums of the files that workers have written and flushed. These are not read again.
        """
        paths = {path.absolute() for path in partial.rglob("*") if path.is_file()}
        paths.update(sealed)
        files = {str(path.relative_to(partial.absolute())): path for path in sorted(paths)}
        manifest = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "state": state,
            "files": {name: path.stat().st_size for name, path in files.items()},
            "checksums": {name: sealed.get(path) or seal(path) for name, path in files.items()},
        }
        manifest["checksum"] = _checksum_of(manifest)
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
        subfolders = [path for path in partial.rglob("*") if path.is_dir()]
        for path in [partial / MANIFEST, *subfolders, partial]:
            flush(path)
        partial.rename(self.path(step))
        flush(self.folder)
        return Checkpoint(self.path(step), step, state, tuple(files))

    def keep_only(self, steps: Container[int | None]) -> None:
        """Delete the checkpoints of all other steps."""
        for step in self.written():
            if step not in steps:
                self.remove(step)

    def remove(self, step: int) -> None:
        """Delete a checkpoint, but no file that someone has added to its folder.

        The folder is renamed, or its manifest is deleted, before anything else. So a kill cannot leave a partly deleted
        folder that still counts as a checkpoint.
        """
        folder = self.path(step)
        if folder.is_symlink():  # runs make no such links, so this one is the user's
            return
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            own_files = {folder / name for name in (MANIFEST, *manifest["files"])}
            present = {path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}
            if present <= own_files:
                renamed = folder.rename(self._temporary_path())
                shutil.rmtree(renamed, ignore_errors=True)
                return
            (folder / MANIFEST).unlink()
            for path in own_files & present:
                path.unlink(missing_ok=True)
            for path in sorted(folder.rglob("*"), reverse=True):
                with suppress(OSError):  # only empty folders go
                    path.rmdir()
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning("Cannot remove %s: %s", folder, error)

    def link(self, name: str, step: int | None) -> None:
        """Point the symbolic link `name` at a step's folder, or remove the link if `step` is None.

        If the user has put something else under that name, it is left alone.
        """
        path = self.folder / name
        if path.is_symlink():
            if not str(path.readlink()).startswith("step_"):
                return
        elif path.exists():
            return
        if step is None:
            path.unlink(missing_ok=True)
            return
        new_link = self.folder / ".link"  # renaming it over the old link is atomic
        try:
            new_link.unlink(missing_ok=True)
            new_link.symlink_to(self.path(step).name)
            new_link.replace(path)
        except OSError as error:  # some file systems have no links
            log.warning("Cannot link %s to step %d: %s", path, step, error.strerror)

    def _temporary_path(self) -> Path:
        return self.folder / f".partial_{uuid.uuid4().hex[:8]}"


def read_manifest(folder: Path) -> dict[str, Any]:
    """Read a checkpoint's manifest, and verify its format version and its own checksum."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    version = manifest["format_version"]
    stored_checksum = manifest.pop("checksum", None)
    if version > FORMAT_VERSION:
        # If the checksum fits once our version is put back, the version number is not newer but damaged.
        as_our_version = manifest | {"format_version": FORMAT_VERSION}
        if stored_checksum != _checksum_of(as_our_version):
            raise UserError(f"{folder} was written by a newer release (format {version})")
    if stored_checksum != _checksum_of(manifest):
        raise _wrong_checksum(MANIFEST)
    return manifest


def step_of(path: Path) -> int:
    """Return the N of a `step_N` folder."""
    return int(path.name.removeprefix("step_"))


def find_checkpoint(path: Path, unread: tuple[str, ...] = FOR_TRAINING, check: Check | None = None) -> Checkpoint:
    """Open the checkpoint at `path`, or the newest one if `path` is a folder of checkpoints or a run's folder."""
    if (path / MANIFEST).exists():
        return Checkpoint.open(path, unread, check)
    for folder in (path, path / "checkpoints"):
        checkpoint = CheckpointStore(folder).newest(unread, check)
        if checkpoint:
            return checkpoint
    raise UserError(f"there is no checkpoint in {path}")


def _verify_sizes(folder: Path, sizes: Mapping[str, int], unread: tuple[str, ...]) -> None:
    for name, expected in sizes.items():
        if name.startswith(unread):
            continue
        actual = (folder / name).stat().st_size
        if actual != expected:
            raise ValueError(f"{name} should have {expected} bytes, but has {actual}")


def _wrong_checksum(name: str) -> ValueError:
    return ValueError(f"{name} has changed since it was written: its checksum is wrong")


def _checksum_of(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest).encode())
