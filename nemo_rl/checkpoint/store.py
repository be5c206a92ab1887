"""A folder of `step_N` checkpoints, each of which is whole or not there."""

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
FOR_TRAINING = ("policy/optimizer/", "critic/", "reference")  # what is not needed to use the model

Check = Callable[["Checkpoint"], None]  # raises DamagedCheckpoint


class DamagedCheckpoint(UserError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    state: dict[str, Any]
    files: tuple[str, ...]
    unverified: dict[str, str] = field(default_factory=dict)  # the checksums of shard files that were not read

    @classmethod
    def open(cls, folder: Path, unread: tuple[str, ...] = (), check: Check | None = None) -> "Checkpoint":
        """Verify the size and the checksum of every file but those whose names start with one of `unread`.

        Shard files are nearly all of the bytes. If `check` is given, it is called in place of reading them, and
        the caller must have them verified before it uses them.
        """
        try:
            manifest = read_manifest(folder)
            for name, size in manifest["files"].items():
                if not name.startswith(unread) and (actual := (folder / name).stat().st_size) != size:
                    raise ValueError(f"{name} should have {size} bytes, and has {actual}")
            expected = {name: own for name, own in manifest["checksums"].items() if not name.startswith(unread)}
            shards = {name: own for name, own in expected.items() if Path(name).match("rank_*.safetensors")}
            checkpoint = cls(folder, manifest["step"], manifest["state"], tuple(manifest["files"]), shards)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: {error}") from error
        checkpoint._verify({name: own for name, own in expected.items() if name not in shards})
        if check:
            check(checkpoint)
            return checkpoint
        checkpoint.verify_shards()
        return replace(checkpoint, unverified={})

    def options(self) -> dict[str, Any]:
        """Return the config of the run that saved it."""
        return yaml.safe_load((self.folder / "config.yaml").read_bytes())

    def verify_shards(self, found: Mapping[Path, str | OSError] | None = None) -> None:
        """Read the shard files that `open` has left, unless `found` has what others have read."""
        self._verify(self.unverified, found)

    def _verify(self, expected: dict[str, str], found: Mapping[Path, str | OSError] | None = None) -> None:
        paths = {name: self.folder.absolute() / name for name in expected}
        if found is None:
            found = checksums(list(paths.values()))
        for name, path in paths.items():
            if found[path] != expected[name]:
                changed = ValueError(f"{name} has changed since it was written: its checksum is wrong")
                cause = error if isinstance(error := found[path], OSError) else changed
                raise DamagedCheckpoint(f"{self.folder} is not a whole checkpoint: {cause}") from cause


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step}"

    def steps(self) -> list[Path]:
        """The `step_N` folders, oldest first, whole or not."""
        found = [path for path in self.folder.glob("step_*") if re.fullmatch(r"step_[0-9]+", path.name)]
        return sorted((path for path in found if path.is_dir()), key=step_of)

    def written(self) -> list[int]:
        """The steps that have a manifest. Other folders of such a name are not ours."""
        return [step_of(folder) for folder in self.steps() if (folder / MANIFEST).exists()]

    def newest(self, unread: tuple[str, ...] = (), check: Check | None = None) -> Checkpoint | None:
        """Return the newest checkpoint that is not damaged, with a warning for each newer one that is."""
        for folder in reversed(self.steps()):
            try:
                return Checkpoint.open(folder, unread, check)
            except DamagedCheckpoint as error:
                log.warning("%s. It is passed over.", error)
        return None

    @contextmanager
    def staging(self, step: int) -> Iterator[Path]:
        """A folder to fill and commit. Its name is new, so that a lost worker which wakes up cannot write into it."""
        for leftover in self.folder.glob(".partial*"):
            if re.fullmatch(r"\.partial(_[0-9a-f]{8})?", leftover.name):
                shutil.rmtree(leftover, ignore_errors=True)
        partial = self._unused_name()
        try:
            partial.mkdir(parents=True)
            yield partial
        except OSError as error:
            raise RunError(f"cannot save step {step} in {self.folder}: {error}") from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def commit(self, partial: Path, step: int, state: dict[str, Any], sealed: Checksums) -> Checkpoint:
        """The folder gets its name only once it is on the disk. `sealed` has the files that workers have written."""
        files = {path.absolute() for path in partial.rglob("*") if path.is_file()} | set(sealed)
        named = {str(path.relative_to(partial.absolute())): path for path in sorted(files)}
        manifest = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "state": state,
            "files": {name: path.stat().st_size for name, path in named.items()},
            "checksums": {name: sealed.get(path) or seal(path) for name, path in named.items()},
        }
        text = json.dumps(manifest | {"checksum": _checksum_of(manifest)}, indent=1)
        (partial / MANIFEST).write_text(text, encoding="utf-8")
        for path in [partial / MANIFEST, *filter(Path.is_dir, partial.rglob("*")), partial]:
            flush(path)
        partial.rename(self.path(step))
        flush(self.folder)
        return Checkpoint(self.path(step), step, state, tuple(named))

    def keep_only(self, steps: Container[int | None]) -> None:
        for step in self.written():
            if step not in steps:
                self.remove(step)

    def remove(self, step: int) -> None:
        """Delete a checkpoint, but no file that someone has added to its folder. A kill leaves no half of one."""
        folder = self.path(step)
        if folder.is_symlink():  # no run makes one
            return
        try:
            own = {folder / name for name in (MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["files"])}
            present = {path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}
            if present <= own:
                shutil.rmtree(folder.rename(self._unused_name()), ignore_errors=True)
                return
            (folder / MANIFEST).unlink()  # first, so that what is left no longer counts
            for path in own & present:
                path.unlink(missing_ok=True)
            for path in sorted(folder.rglob("*"), reverse=True):
                with suppress(OSError):  # a file, or a folder with one
                    path.rmdir()
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning("Cannot remove %s: %s", folder, error)

    def link(self, name: str, step: int | None) -> None:
        """Point `name` at a step, or at none. What has that name and is not such a link stays."""
        path = self.folder / name
        new = self.folder / ".link"
        if not (str(path.readlink()).startswith("step_") if path.is_symlink() else not path.exists()):
            return
        if step is None:
            path.unlink(missing_ok=True)
            return
        try:
            new.unlink(missing_ok=True)
            new.symlink_to(self.path(step).name)
            new.replace(path)
        except OSError as error:  # some file systems have no links
            log.warning("Cannot link %s to step %d: %s", path, step, error.strerror)

    def _unused_name(self) -> Path:
        return self.folder / f".partial_{uuid.uuid4().hex[:8]}"


def read_manifest(folder: Path) -> dict[str, Any]:
    """Read a checkpoint's manifest, and verify its format version and its own checksum."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    version = manifest["format_version"]
    written = manifest.pop("checksum", None)
    # With this format's checksum, it is the version itself that is damaged.
    if version > FORMAT_VERSION and written != _checksum_of(manifest | {"format_version": FORMAT_VERSION}):
        raise UserError(f"{folder} was written by a newer release (format {version})")
    if written != _checksum_of(manifest):
        raise ValueError(f"{MANIFEST} has changed since it was written: its checksum is wrong")
    return manifest


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


def find_checkpoint(path: Path, unread: tuple[str, ...] = FOR_TRAINING, check: Check | None = None) -> Checkpoint:
    """The checkpoint at `path`, or the newest in the checkpoint folder or run folder there."""
    if (path / MANIFEST).exists():
        return Checkpoint.open(path, unread, check)
    for folder in (path, path / "checkpoints"):
        if checkpoint := CheckpointStore(folder).newest(unread, check):
            return checkpoint
    raise UserError(f"there is no checkpoint in {path}")


def _checksum_of(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest).encode())
