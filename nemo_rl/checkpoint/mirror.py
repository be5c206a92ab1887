"""Checkpoints in remote storage. A copy counts once its manifest is there, which goes last."""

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

BEAT_SECONDS = 10.0
_MISSED_BEATS = 3


def newest_at(url: str) -> str:
    """The newest checkpoint in the checkpoint folder or run folder there, or else the address itself."""
    url = url.rstrip("/")
    steps = rf"{re.escape(url)}(?:/checkpoints)?/step_(\d+)(?=/{MANIFEST}$)"
    found = [match for file in list_files(url) if (match := re.match(steps, file))]
    return max(found, key=lambda match: int(match[1]))[0] if found else url


class Mirror:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        with self._failing_as(UserError, "checkpoint.save_dir: cannot use"):
            _, self._root = fsspec.url_to_fs(self.url)
        self._lease = f"{self._root}/.lease"

    @property
    def _storage(self) -> Any:
        """This thread's client. fsspec keeps one for each thread, unless the storage's can be shared."""
        return fsspec.url_to_fs(self.url)[0]

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Object stores have no locks. A run keeps rewriting a file, and one that stays the same is a dead run's."""
        with self._failing_as(UserError, "checkpoint.save_dir: cannot write to"):
            if (seen := self._read_lease()) is not None:
                log.warning("Waiting %g s to see if another run is using %s.", _MISSED_BEATS * BEAT_SECONDS, self.url)
                for _ in range(_MISSED_BEATS):
                    time.sleep(BEAT_SECONDS)
                    if self._read_lease() not in (seen, None):
                        raise UserError(f"checkpoint.save_dir: another run is using {self.url}")
            self._storage.makedirs(self._root, exist_ok=True)
            self._renew()
        ended = Event()
        beating = Thread(target=self._beat, args=[ended], name="lease", daemon=True)
        beating.start()
        try:
            yield
        finally:
            ended.set()
            beating.join()
            with suppress(Exception):  # it expires anyway
                self._storage.rm_file(self._lease)

    def written(self) -> list[int]:
        with self._failing_as(RunError, "cannot list"):
            self._storage.invalidate_cache()
            names = [PurePosixPath(path).parent.name for path in self._storage.glob(f"{self._root}/step_*/{MANIFEST}")]
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step_[0-9]+", name))

    def upload(self, checkpoint: Checkpoint, interrupted: Event) -> None:
        """Copy a checkpoint, after any models that it relies on and that are not there yet."""
        with self._failing_as(RunError, f"cannot copy step {checkpoint.step} to"):
            for name in copies_needed(checkpoint.state):
                source = checkpoint.folder.parent / COPIES / name
                target = f"{self._root}/{COPIES}/{name}"
                if source.exists() and not self._storage.exists(f"{target}/{COPY_NOTE}"):
                    files = [str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()]
                    self._put_folder(source, target, files, COPY_NOTE, interrupted)
            self._put_folder(checkpoint.folder, self._path(checkpoint.step), checkpoint.files, MANIFEST, interrupted)

    def _put_folder(self, source: Path, target: str, files: Sequence[str], last: str, interrupted: Event) -> None:
        """Copy the files side by side, and then `last`. Once `interrupted` is set, no file is begun."""

        def put(name: str) -> None:
            if interrupted.is_set():
                raise InterruptedError("the run was interrupted")
            self._storage.put_file(str(source / name), f"{target}/{name}")

        self._make_folders(target, [*files, last])
        transfer_all(put, [name for name in files if name != last])
        put(last)

    def download(self, step: int, store: CheckpointStore) -> Checkpoint:
        """Download a step's checkpoint into the local store. It takes its place there only once it is verified."""
        with store.staging(step) as partial:
            try:
                self._download(step, partial)
                whole = Checkpoint.open(partial)
            except (DamagedCheckpoint, FileNotFoundError, ValueError, KeyError) as error:
                cause = error.__cause__ or error
                raise DamagedCheckpoint(f"{self.url}/step_{step} is not a whole checkpoint: {cause}") from error
            shutil.rmtree(store.path(step), ignore_errors=True)  # a copy that was damaged here
            return replace(whole, folder=partial.rename(store.path(step)))

    def keep_only(self, steps: Container[int]) -> None:
        for step in self.written():
            if step not in steps:
                with self._failing_as(RunError, f"cannot remove step {step} from"):
                    self._remove(self._path(step))

    def _remove(self, folder: str) -> None:
        """Delete a checkpoint, but no file that someone has added to its folder."""
        own = {f"{folder}/{name}" for name in json.loads(self._storage.cat_file(f"{folder}/{MANIFEST}"))["files"]}
        self._storage.rm_file(f"{folder}/{MANIFEST}")
        present = set(self._storage.find(folder))
        if present <= own:
            self._storage.rm(folder, recursive=True)
        else:
            self._storage.rm(sorted(own & present))

    def set_aside(self, after: int) -> None:
        """Move the checkpoints of steps past `after` into a `replaced_*` folder."""
        if later := [step for step in self.written() if step > after]:
            replaced = time.strftime("replaced_%Y%m%d_%H%M%S_") + uuid.uuid4().hex[:8]
            with self._failing_as(RunError, "cannot move earlier checkpoints in"):
                for step in later:
                    self._move(self._path(step), f"{self._root}/{replaced}/step_{step}")
            log.warning("Earlier checkpoints are now in %s/%s.", self.url, replaced)

    def _move(self, source: str, target: str) -> None:
        """Move a checkpoint file by file. A recursive move also copies the folders, which an S3 server may refuse."""

        def move(name: str) -> None:
            self._storage.mv(f"{source}/{name}", f"{target}/{name}")

        names = [path.removeprefix(f"{source}/") for path in self._storage.find(source)]
        self._make_folders(target, names)
        move(MANIFEST)  # first, so that what is left no longer counts
        transfer_all(move, [name for name in names if name != MANIFEST])
        with suppress(FileNotFoundError):
            self._storage.rm(source, recursive=True)

    def _make_folders(self, parent: str, names: Iterable[str]) -> None:
        for folder in sorted({f"{parent}/{name}".rpartition("/")[0] for name in names}):
            self._storage.makedirs(folder, exist_ok=True)

    def _download(self, step: int, folder: Path) -> None:
        with self._failing_as(RunError, f"cannot read step {step} from", unless=FileNotFoundError):
            manifest = self._storage.cat_file(f"{self._path(step)}/{MANIFEST}")
        (folder / MANIFEST).write_bytes(manifest)

        def get(name: str) -> None:
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"{name} lies outside it")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with self._failing_as(RunError, f"cannot read step {step} from", unless=FileNotFoundError):
                self._storage.get_file(f"{self._path(step)}/{name}", str(folder / name))

        transfer_all(get, json.loads(manifest)["files"])

    def _path(self, step: int) -> str:
        return f"{self._root}/step_{step}"

    def _read_lease(self) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._storage.cat_file(self._lease)
        return None

    def _renew(self) -> None:
        self._storage.pipe_file(self._lease, uuid.uuid4().hex.encode())

    def _beat(self, ended: Event) -> None:
        while not ended.wait(BEAT_SECONDS):
            with suppress(Exception):  # the next upload reports storage that has gone
                self._renew()

    @contextmanager
    def _failing_as(self, kind: type[Exception], what: str, unless: type[Exception] = UserError) -> Iterator[None]:
        try:
            yield
        except unless:
            raise
        except Exception as error:  # each storage's client has errors of its own
            raise kind(f"{what} {self.url}: {error}") from error
