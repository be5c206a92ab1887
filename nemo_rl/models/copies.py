"""A run's own copies of the models that it starts from, so that changing or deleting the originals cannot break it.

The copies are in `base_models`, beside the run's checkpoints. Weights are hard links where the file system allows it.
A model on the Hub needs no copy, because its commit identifies it for good.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from nemo_rl.checkpoint.base_models import COPIES, COPY_NOTE
from nemo_rl.checkpoint.store import FOR_TRAINING, Checkpoint, read_manifest
from nemo_rl.checkpoint.verification import check_model
from nemo_rl.errors import RunError, UserError
from nemo_rl.models.fingerprint import WEIGHT_SUFFIXES, files_of, fingerprint_of
from nemo_rl.models.names import Part, hidden, joined, parts_of, to_store
from nemo_rl.models.origin import Origin, identity, loading, locate, pin
from nemo_rl.models.recipe import Recipe

log = logging.getLogger("nemo_rl")


class InitialModel(NamedTuple):
    """A model that a run began with, as its checkpoints record it."""

    given: str  # a hash of the name that the config gave
    name: str  # the pinned name
    identity: str  # see `origin.identity`
    copies: Sequence[str] = ()  # the folders in `base_models` that it needs, with those of its own bases


class ModelCopies:
    """Decides which model each of a run's model names stands for, and makes the run's copies of them.

    Args:
        save_dir: The run's checkpoint folder. If it is None, the models are chosen but not copied.
        earlier: The models that the checkpoint to resume from began with, by their config keys.
    """

    def __init__(self, save_dir: Path | None, earlier: Mapping[str, InitialModel]) -> None:
        self._folder = save_dir.absolute() / COPIES if save_dir else None
        self._earlier = earlier
        self._sources: dict[Path, tuple[Origin, str]] = {}  # each copy's folder -> its original, and that one's name
        self.starts: dict[str, InitialModel] = {}

    @contextmanager
    def in_use(self) -> Iterator["ModelCopies"]:
        """Make `pin_model` and `current_copies` use this object within the block."""
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def pin(self, name: str, key: str) -> str:
        """Return the pinned name of the model at the config's `key`, including where this run keeps its copy."""
        if key in self.starts:
            return self.starts[key].name
        chosen = self._choose(name, key)
        if not self._folder or all(part.is_on_hub for part in parts_of(chosen)):
            return chosen
        with loading(key, name):
            needed: set[str] = set()
            pinned = self._with_copies(chosen, needed)
            self.starts[key] = InitialModel(
                given=hash_of(name), name=pinned, identity=identity(chosen), copies=sorted(needed)
            )
        if any(part.copy for part in parts_of(chosen)):  # the original may be gone, so planning needs the copy now
            self.make()
        return pinned

    def fingerprints(self) -> dict[str, str]:
        """Return a hash of each model's files, by its key."""
        return {key: fingerprint_of(start.name) for key, start in self.starts.items()}

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """Return what a checkpoint records of each model, by its key."""
        state = {}
        for key, start in self.starts.items():
            state[key] = start._asdict() | {"name": to_store(start.name)}
        return state

    def make(self) -> None:
        """Make the copies that the run does not have yet."""
        for target in self._sources:
            self._make(target)

    def _choose(self, name: str, key: str) -> str:
        """Return the pinned name of the model to use.

        A resumed run keeps the model that it began with, even if `name` has since been deleted or trained further.
        If `name` now stands for a different model, that one is returned, so that resuming can report the change.
        """
        earlier = self._earlier.get(key)
        if earlier is None or not _still_loads(earlier):
            return pin(name, key)
        try:
            current = pin(name, key)
        except UserError:
            if earlier.given != hash_of(name):
                raise
            log.warning("%s: %s is no longer there, so the run goes on with its own copy.", key, name)
        else:
            if not _is_same_model_or_run(name, current, earlier.name):
                return current
            if identity(current) != earlier.identity:
                log.warning("%s: %s has been trained on since. This run keeps %s.", key, name, earlier.identity)
        if checkpoint := locate(earlier.name).checkpoint:
            with loading(key, name):  # opening it checks that it is not damaged
                Checkpoint.open(checkpoint, FOR_TRAINING, check_model)
        return earlier.name

    def _with_copies(self, pinned: str, needed: set[str]) -> str:
        """Return the name with the places of this run's copies, and add the names of their folders to `needed`."""
        return joined([self._with_copy(part, needed) for part in parts_of(pinned)])

    def _with_copy(self, part: Part, needed: set[str]) -> Part:
        """Plan the copy of one model or adapter, and of the models that it was trained from. Nothing is written yet."""
        if part.is_on_hub or not self._folder:
            return part
        origin = locate(str(part))
        is_a_copy = (origin.folder / COPY_NOTE).exists() and origin.folder.parent.name == COPIES
        folder_name = origin.folder.name if is_a_copy else _folder_name(origin)
        target = self._folder / folder_name
        self._sources[target] = origin, part.name
        needed.add(target.name)
        if origin.checkpoint:
            # The checkpoint's own base is copied too: an adapter needs it, and a full model's export takes the
            # untrained parts from it. If it is missing, that is reported when it is needed.
            with suppress(UserError):
                self._with_copies(Recipe.load(origin.checkpoint / "policy").name, needed)
        return Part(part.name, target)

    def _make(self, target: Path) -> None:
        """Write one copy, unless it exists. It is renamed into place, so it is either complete or absent."""
        origin, name = self._sources[target]
        if target.exists():
            return
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            for leftover in target.parent.glob(".partial_*"):
                shutil.rmtree(leftover, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix=".partial_", dir=target.parent) as scratch:
                partial = Path(scratch, "model")
                copied_bytes = 0
                for file in files_of(origin):
                    copied_bytes += _link_or_copy(origin.folder / file, partial / file)
                (partial / COPY_NOTE).write_text(json.dumps({"original": hidden(name)}), encoding="utf-8")
                partial.rename(target)
        except OSError as error:
            raise RunError(f"cannot keep a copy of {name} in {target.parent}: {error}") from error
        if copied_bytes:
            gib = copied_bytes / 2**30
            log.warning("Copied %s to %s (%.1f GiB), as its weights cannot be linked.", name, target, gib)


_current: ContextVar[ModelCopies | None] = ContextVar("model_copies", default=None)


def pin_model(name: str, key: str) -> str:
    """Pin the name of a model whose weights will be read. In a training run, the result also names the run's copy."""
    copies = _current.get()
    return copies.pin(name, key) if copies else pin(name, key)


def current_copies() -> ModelCopies:
    """Return the copies of the training run in progress."""
    copies = _current.get()
    assert copies, "only a training run has copies of its models"
    return copies


def hash_of(name: str) -> str:
    """Return a short hash of a name, which can be stored even if the name holds a secret."""
    return hashlib.blake2b(name.encode(errors="replace"), digest_size=8).hexdigest()


def _still_loads(start: InitialModel) -> bool:
    """Return whether the model that a run began with can still be found, and is unchanged."""
    with suppress(UserError, OSError, ValueError):
        for part in parts_of(start.name):
            locate(str(part))
        return identity(start.name) == start.identity
    return False


def _is_same_model_or_run(given: str, current: str, earlier: str) -> bool:
    """Return whether the name `given` stands for the model that the run began with, or for a later step of its run.

    `current` is what the name pins to now, and `earlier` what it pinned to when the run began.
    """
    current_checkpoint = locate(current).checkpoint
    earlier_checkpoint = locate(earlier).checkpoint
    if not (current_checkpoint and earlier_checkpoint):
        return fingerprint_of(current) == fingerprint_of(earlier)
    current_manifest = read_manifest(current_checkpoint)
    earlier_manifest = read_manifest(earlier_checkpoint)
    if current_manifest["state"]["run_id"] != earlier_manifest["state"]["run_id"]:
        return False
    if re.fullmatch(r"step_\d+", Path(given).name):  # the user asked for that very step
        return current_manifest["step"] == earlier_manifest["step"]
    return True


def _folder_name(origin: Origin) -> str:
    """Return the name of a copy's folder. It changes whenever any of the original's files does."""
    stats = {name: (origin.folder / name).stat() for name in files_of(origin)}
    files = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hash_of(f"{files} {fingerprint_of(str(origin.folder))}")


def _link_or_copy(source: Path, target: Path) -> int:
    """Hard-link or copy one file, and return the number of bytes of weights that were copied.

    Only safetensors files are linked. Editors and `torch.save` rewrite a file in place, which would change a link too.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix == ".safetensors":
        with suppress(OSError):  # another file system, one without links, or another user's file
            os.link(source.resolve(), target)
            return 0
    shutil.copy2(source, target)
    return target.stat().st_size if source.suffix in WEIGHT_SUFFIXES else 0
