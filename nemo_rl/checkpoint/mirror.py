"""A run's checkpoints in remote storage, such as an S3 bucket.

Object stores cannot rename a folder atomically. So the manifest is uploaded last and deleted first, and a checkpoint
counts only while its manifest is there.
"""

import json
import logging
import re
import shutil
import time
import uuid
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from threading import Event, Thread
from typing import Any

import fsspec

from nemo_rl.checkpoint.base_models import COPIES, COPY_NOTE, copies_needed
from nemo_rl.checkpoint.store import MANIFEST, Checkpoint, CheckpointStore, DamagedCheckpoint
from nemo_rl.errors import RunError, UserError
from nemo_rl.remote import list_files, transfer_all

log = logging.getLogger("nemo_rl")

BEAT_SECONDS = 10.0  # how often a run rewrites its lease file
_MISSED_BEATS = 3  # a lease that has not changed after this many heartbeats has expired


def newest_at(url: str) -> str:
    """Return the URL of the newest checkpoint in a remote checkpoint folder or run folder, or else `url` itself."""
    url = url.rstrip("/")
    manifest_pattern = rf"(?P<folder>{re.escape(url)}(?:/checkpoints)?/step_(?P<step>\d+))/{MANIFEST}$"
    matches = [match for file in list_files(url) if (match := re.match(manifest_pattern, file))]
    if not matches:
        return url
    newest = max(matches, key=lambda match: int(match["step"]))
    return newest["folder"]


class RemoteStore:
    """A folder of `step_N` checkpoints at a URL that fsspec can reach."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        with self._errors_as(UserError, "checkpoint.save_dir: cannot use"):
            _, self._root = fsspec.url_to_fs(self.url)
        self._lease = f"{self._root}/.lease"

    @property
    def _storage(self) -> Any:
        """The fsspec file system. It is looked up each time, because fsspec keeps one per thread for some storages."""
        return fsspec.url_to_fs(self.url)[0]

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Reserve the folder for this run during the block, or raise a `UserError` if another run is using it.

        Object stores have no locks. Instead, a run keeps rewriting a lease file, and one that stops changing is taken
        to be left over from a dead run.
        """
        with self._errors_as(UserError, "checkpoint.save_dir: cannot write to"):
            self._refuse_if_in_use()
            self._storage.makedirs(self._root, exist_ok=True)
            self._renew_lease()
        ended = Event()
        heartbeat = Thread(target=self._renew_lease_until, args=[ended], name="lease", daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            ended.set()
            heartbeat.join()
            with suppress(Exception):  # it expires anyway
                self._storage.rm_file(self._lease)

    def written(self) -> list[int]:
        """Return the steps that have a manifest, oldest first."""
        with self._errors_as(RunError, "cannot list"):
            self._storage.invalidate_cache()
            manifests = self._storage.glob(f"{self._root}/step_*/{MANIFEST}")
        names = [PurePosixPath(manifest).parent.name for manifest in manifests]
        return sorted(int(name.removeprefix("step_")) for name in names if re.fullmatch(r"step_[0-9]+", name))

    def upload(self, checkpoint: Checkpoint, interrupted: Event) -> None:
        """Upload a checkpoint, after any base models that it relies on and that are not there yet."""
        with self._errors_as(RunError, f"cannot copy step {checkpoint.step} to"):
            for name in copies_needed(checkpoint.state):
                source = checkpoint.folder.parent / COPIES / name
                target = f"{self._root}/{COPIES}/{name}"
                if source.exists() and not self._storage.exists(f"{target}/{COPY_NOTE}"):
                    files = [str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()]
                    self._upload_folder(source, target, files, COPY_NOTE, interrupted)
            self._upload_folder(checkpoint.folder, self._path(checkpoint.step), checkpoint.files, MANIFEST, interrupted)

    def download(self, step: int, store: CheckpointStore) -> Checkpoint:
        """Download a step's checkpoint into the local store. It takes its place there only once it is verified."""
        with store.staging(step) as partial:
            try:
                self._download_files(step, partial)
                checkpoint = Checkpoint.open(partial)
            except (DamagedCheckpoint, FileNotFoundError, ValueError, KeyError) as error:
                cause = error.__cause__ or error
                raise DamagedCheckpoint(f"{self.url}/step_{step} is not a whole checkpoint: {cause}") from error
            shutil.rmtree(store.path(step), ignore_errors=True)  # the disk may hold a damaged copy
            folder = partial.rename(store.path(step))
            return replace(checkpoint, folder=folder)

    def keep_only(self, steps: Container[int]) -> None:
        """Delete the checkpoints of all other steps."""
        for step in self.written():
            if step not in steps:
                with self._errors_as(RunError, f"cannot remove step {step} from"):
                    self._remove(self._path(step))

    def set_aside(self, after: int) -> None:
        """Move the checkpoints of steps past `after` into a new `replaced_*` folder."""
        later_steps = [step for step in self.written() if step > after]
        if not later_steps:
            return
        replaced = time.strftime("replaced_%Y%m%d_%H%M%S_") + uuid.uuid4().hex[:8]
        with self._errors_as(RunError, "cannot move earlier checkpoints in"):
            for step in later_steps:
                self._move(self._path(step), f"{self._root}/{replaced}/step_{step}")
        log.warning("Earlier checkpoints are now in %s/%s.", self.url, replaced)

    def _path(self, step: int) -> str:
        return f"{self._root}/step_{step}"

    def _upload_folder(self, source: Path, target: str, files: Sequence[str], last: str, interrupted: Event) -> None:
        """Upload the files in parallel, and then the file `last`. Once `interrupted` is set, no new file is started."""

        def upload_file(name: str) -> None:
            if interrupted.is_set():
                raise InterruptedError("the run was interrupted")
            self._storage.put_file(str(source / name), f"{target}/{name}")

        self._make_folders(target, [*files, last])
        transfer_all(upload_file, [name for name in files if name != last])
        upload_file(last)

    def _download_files(self, step: int, folder: Path) -> None:
        """Download a step's manifest and the files that it lists. A missing one raises `FileNotFoundError`."""
        failure = f"cannot read step {step} from"
        with self._errors_as(RunError, failure, unless=FileNotFoundError):
            manifest = self._storage.cat_file(f"{self._path(step)}/{MANIFEST}")
        (folder / MANIFEST).write_bytes(manifest)

        def download_file(name: str) -> None:
            target = folder / name
            if not target.resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"its manifest lists {name}, which is outside its folder")
            target.parent.mkdir(parents=True, exist_ok=True)
            with self._errors_as(RunError, failure, unless=FileNotFoundError):
                self._storage.get_file(f"{self._path(step)}/{name}", str(target))

        transfer_all(download_file, json.loads(manifest)["files"])

    def _remove(self, folder: str) -> None:
        """Delete a checkpoint, but no file that someone has added to its folder."""
        manifest = json.loads(self._storage.cat_file(f"{folder}/{MANIFEST}"))
        own_files = {f"{folder}/{name}" for name in manifest["files"]}
        self._storage.rm_file(f"{folder}/{MANIFEST}")
        present = set(self._storage.find(folder))
        if present <= own_files:
            self._storage.rm(folder, recursive=True)
        else:
            self._storage.rm(sorted(own_files & present))

    def _move(self, source: str, target: str) -> None:
        """Move a checkpoint file by file. A recursive move also copies the folders, which an S3 server may refuse."""

        def move_file(name: str) -> None:
            self._storage.mv(f"{source}/{name}", f"{target}/{name}")

        names = [path.removeprefix(f"{source}/") for path in self._storage.find(source)]
        self._make_folders(target, names)
        move_file(MANIFEST)  # first, so that what is left no longer counts as a checkpoint
        transfer_all(move_file, [name for name in names if name != MANIFEST])
        with suppress(FileNotFoundError):
            self._storage.rm(source, recursive=True)

    def _make_folders(self, parent: str, names: Iterable[str]) -> None:
        """Create the folders that will hold files of these names under `parent`."""
        folders = {f"{parent}/{name}".rpartition("/")[0] for name in names}
        for folder in sorted(folders):
            self._storage.makedirs(folder, exist_ok=True)

    def _refuse_if_in_use(self) -> None:
        """If there is a lease file, watch it for a few heartbeats, and raise a `UserError` if it changes."""
        first_seen = self._read_lease()
        if first_seen is None:
            return
        log.warning("Waiting %g s to see if another run is using %s.", _MISSED_BEATS * BEAT_SECONDS, self.url)
        for _ in range(_MISSED_BEATS):
            time.sleep(BEAT_SECONDS)
            if self._read_lease() not in (first_seen, None):
                raise UserError(f"checkpoint.save_dir: another run is using {self.url}")

    def _read_lease(self) -> bytes | None:
        try:
            return self._storage.cat_file(self._lease)
        except FileNotFoundError:
            return None

    def _renew_lease(self) -> None:
        self._storage.pipe_file(self._lease, uuid.uuid4().hex.encode())

    def _renew_lease_until(self, ended: Event) -> None:
        while not ended.wait(BEAT_SECONDS):
            with suppress(Exception):  # if the storage is gone, the next upload reports it
                self._renew_lease()

    @contextmanager
    def _errors_as(self, kind: type[Exception], failure: str, unless: type[Exception] = UserError) -> Iterator[None]:
        """Raise an error in the block as a `kind` that says `failure` and the URL. Errors of type `unless` pass."""
        try:
            yield
        except unless:
            raise
        except Exception as error:  # each storage's client has errors of its own
            raise kind(f"{failure} {self.url}: {error}") from error
