"""A run's own copies of the models that it starts from, so that nothing done to the originals can lose the run.

They are in `base_models` beside its checkpoints. Weights are hard links where the file system allows. A model on the
Hub needs no copy, because its commit names it for good.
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
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from nemo_rl.checkpoint.base_models import COPIES, COPY_NOTE
from nemo_rl.checkpoint.store import FOR_TRAINING, MANIFEST, Checkpoint, read_manifest
from nemo_rl.checkpoint.verification import check_model
from nemo_rl.errors import RunError, UserError
from nemo_rl.models import hub
from nemo_rl.models.names import Part, hidden, joined, parts_of, to_store
from nemo_rl.models.origin import Origin, identity, loading, locate, pin, sampled_bytes
from nemo_rl.models.recipe import Recipe

log = logging.getLogger("nemo_rl")

_WEIGHTS = (".safetensors", ".bin")
# The small files that decide what a model reads and writes, unlike its licence or the log of its training.
_SETTINGS = ("*config.json", "*.jinja", "chat_template.json", "*token*", "vocab.*", "merges.txt", "*.model")
_BYTES_OF_A_TENSOR = 1024


class Start(NamedTuple):
    """A model that a run began with, as its checkpoints record it."""

    given: str  # a hash of the name in the config
    name: str  # pinned
    identity: str
    copies: Sequence[str] = ()  # the folders in `base_models` that it needs, with those of its own bases


class ModelCopies:
    """Decides which model each name of a run stands for, and makes the copies."""

    def __init__(self, save_dir: Path | None, earlier: Mapping[str, Start]) -> None:
        """`earlier` has the models of the checkpoint that the run goes on from, by their keys.

        Without a `save_dir`, it only chooses among them and makes no copies.
        """
        self._folder = save_dir.absolute() / COPIES if save_dir else None
        self._earlier = earlier
        self._sources: dict[Path, tuple[Origin, str]] = {}  # by the copy's folder, with the original's name
        self.starts: dict[str, Start] = {}

    @contextmanager
    def in_use(self) -> Iterator["ModelCopies"]:
        """Within the block, `pin_model` answers for this run."""
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def pin(self, name: str, key: str) -> str:
        """Return the pinned name of the model, with the place of this run's copy."""
        if key not in self.starts:
            chosen = self._choose(name, key)
            if not self._folder or all(part.is_on_hub for part in parts_of(chosen)):
                return chosen
            with loading(key, name):
                needed: set[str] = set()
                pinned = self._with_copies(chosen, needed)
                self.starts[key] = Start(hash_of(name), pinned, identity(chosen), sorted(needed))
            if any(part.copy for part in parts_of(chosen)):  # the original may have gone, so planning needs the copy
                self.make()
        return self.starts[key].name

    def fingerprints(self) -> dict[str, str]:
        """Return a hash of each model's files, by its key."""
        return {key: fingerprint_of(start.name) for key, start in self.starts.items()}

    def state_dict(self) -> dict[str, dict[str, Any]]:
        return {key: start._replace(name=to_store(start.name))._asdict() for key, start in self.starts.items()}

    def make(self) -> None:
        """Make the copies that the run does not have yet."""
        for target in self._sources:
            self._make(target)

    def _choose(self, name: str, key: str) -> str:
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
            if not _is_the_same_or_trained_on(name, current, earlier.name):
                return current
            if identity(current) != earlier.identity:
                log.warning("%s: %s has been trained on since. This run keeps %s.", key, name, earlier.identity)
        if checkpoint := locate(earlier.name).checkpoint:
            with loading(key, name):
                Checkpoint.open(checkpoint, FOR_TRAINING, check_model)
        return earlier.name

    def _with_copies(self, pinned: str, needed: set[str]) -> str:
        """Return the name with the places of this run's copies, and add the names of their folders to `needed`."""
        return joined([self._with_copy(part, needed) for part in parts_of(pinned)])

    def _with_copy(self, part: Part, needed: set[str]) -> Part:
        if part.is_on_hub or not self._folder:
            return part
        origin = locate(str(part))
        is_a_copy = (origin.folder / COPY_NOTE).exists() and origin.folder.parent.name == COPIES
        target = self._folder / (origin.folder.name if is_a_copy else _folder_name(origin))
        self._sources[target] = origin, part.name
        needed.add(target.name)
        if origin.checkpoint:
            # An adapter cannot do without its base, and loading it will say so. A whole model's export takes from its
            # base the parts that were not trained.
            with suppress(UserError):
                self._with_copies(Recipe.load(origin.checkpoint / "policy").name, needed)
        return Part(part.name, target)

    def _make(self, target: Path) -> None:
        origin, name = self._sources[target]
        if target.exists():
            return
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            for leftover in target.parent.glob(".partial_*"):
                shutil.rmtree(leftover, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix=".partial_", dir=target.parent) as scratch:
                partial = Path(scratch, "model")
                copied = [_link_or_copy(origin.folder / file, partial / file) for file in _files_of(origin)]
                (partial / COPY_NOTE).write_text(json.dumps({"original": hidden(name)}), encoding="utf-8")
                partial.rename(target)
        except OSError as error:
            raise RunError(f"cannot keep a copy of {name} in {target.parent}: {error}") from error
        if size := sum(copied):
            log.warning("Copied %s to %s (%.1f GiB), as its weights cannot be linked.", name, target, size / 2**30)


_current: ContextVar[ModelCopies | None] = ContextVar("model_copies", default=None)


def pin_model(name: str, key: str) -> str:
    """Pin a model whose weights are read. In a training run, the name also says where the run keeps its copy."""
    copies = _current.get()
    return copies.pin(name, key) if copies else pin(name, key)


def current_copies() -> ModelCopies:
    copies = _current.get()
    assert copies, "a training run has them"
    return copies


def hash_of(name: str) -> str:
    return hashlib.blake2b(name.encode(errors="replace"), digest_size=8).hexdigest()


def _still_loads(start: Start) -> bool:
    with suppress(UserError, OSError, ValueError):
        for part in parts_of(start.name):
            locate(str(part))
        return identity(start.name) == start.identity
    return False


def _is_the_same_or_trained_on(given: str, current: str, earlier: str) -> bool:
    """Whether a name still stands for the model that the run began with, or for the run that it is a step of."""
    now = locate(current).checkpoint
    then = locate(earlier).checkpoint
    if not (now and then):
        return fingerprint_of(current) == fingerprint_of(earlier)
    ours = read_manifest(now)
    theirs = read_manifest(then)
    names_a_step = re.fullmatch(r"step_\d+", Path(given).name)
    return ours["state"]["run_id"] == theirs["state"]["run_id"] and (ours["step"] == theirs["step"] or not names_a_step)


def _files_of(origin: Origin) -> list[str]:
    """List the files that make up a model, without an optimizer's state or its weights in other formats."""
    if origin.checkpoint:
        listed = read_manifest(origin.checkpoint)["files"]
        return [MANIFEST, *(name for name in listed if not name.startswith(FOR_TRAINING))]
    weights = "*.safetensors" if any(origin.folder.glob("*.safetensors")) else "*_model*.bin"
    patterns = (*hub.SMALL_FILES, "additional_chat_templates/*.jinja", weights)
    found = {path for pattern in patterns for path in origin.folder.glob(pattern) if path.is_file()}
    return sorted(str(path.relative_to(origin.folder)) for path in found if path.name != COPY_NOTE)


def fingerprint_of(pinned: str) -> str:
    """Hash what decides a model's outputs: its settings, samples of its weights, and the same of an adapter's base."""
    digest = hashlib.blake2b(digest_size=8)
    for part in parts_of(pinned):
        if part.is_on_hub:
            digest.update(part.name.encode())
            continue
        origin = locate(str(part))
        names = [MANIFEST] if origin.checkpoint else _files_of(origin)
        for name in names:
            if name.endswith(_WEIGHTS):
                digest.update(_hash_of_weights(origin.folder / name))
            elif name == MANIFEST or any(fnmatchcase(name, pattern) for pattern in _SETTINGS):
                digest.update((origin.folder / name).read_bytes())
    return digest.hexdigest()


def _hash_of_weights(path: Path) -> bytes:
    stat = path.stat()
    return _hash_of_version(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=1024)
def _hash_of_version(path: Path, _version: tuple[int, ...]) -> bytes:
    """Hash a piece of every tensor, since two models may differ in one as small as a head or a norm."""
    digest = hashlib.blake2b(sampled_bytes(path))
    if path.suffix != ".safetensors":
        return digest.digest()
    with path.open("rb", buffering=0) as file:
        header_size = int.from_bytes(file.read(8), "little")
        with suppress(ValueError, KeyError, TypeError, AttributeError):  # loading it will say that it is damaged
            header = json.loads(file.read(min(header_size, path.stat().st_size)))
            header.pop("__metadata__", None)
            for start, end in sorted(entry["data_offsets"] for entry in header.values()):
                file.seek(8 + header_size + start)
                digest.update(file.read(min(end - start, _BYTES_OF_A_TENSOR)))
    return digest.digest()


def _folder_name(origin: Origin) -> str:
    """Name a copy so that a folder in which any file has changed gets a new one."""
    stats = {name: (origin.folder / name).stat() for name in _files_of(origin)}
    files = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hash_of(f"{files} {fingerprint_of(str(origin.folder))}")


def _link_or_copy(source: Path, target: Path) -> int:
    """Return the bytes of weights that had to be copied.

    Small files and pickled weights always are, because editors and `torch.save` rewrite a file in place.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix == ".safetensors":
        with suppress(OSError):  # another file system, one without links, or another user's file
            os.link(source.resolve(), target)
            return 0
    shutil.copy2(source, target)
    return target.stat().st_size if source.suffix in _WEIGHTS else 0
