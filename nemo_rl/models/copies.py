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
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from nemo_rl.checkpoint.store import FOR_TRAINING, MANIFEST, Checkpoint, read_manifest
from nemo_rl.checkpoint.verification import check_model
from nemo_rl.errors import RunError, UserError
from nemo_rl.models import hub
from nemo_rl.models.names import COPIES, COPY_NOTE, Part, hidden, joined, parts_of, to_store
from nemo_rl.models.origin import Origin, identity, loading, locate, pin, sampled_bytes
from nemo_rl.models.recipe import Recipe

log = logging.getLogger("nemo_rl")

_WEIGHTS = (".safetensors", ".bin")


class Start(NamedTuple):
    """A model that a run began with, as its checkpoints record it."""

    given: str  # a hash of the name in the config
    name: str  # pinned
    identity: str


class ModelCopies:
    """Decides which model each name of a run stands for, and makes the copies."""

    def __init__(self, save_dir: Path, earlier: Mapping[str, Start]) -> None:
        """`earlier` has the models of the checkpoint that the run goes on from, by their keys."""
        self._folder = save_dir.absolute() / COPIES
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
            if all(part.is_on_hub for part in parts_of(chosen)):
                return chosen
            with loading(key, name):
                self.starts[key] = Start(hash_of(name), self._with_copies(chosen), identity(chosen))
            if any(part.copy for part in parts_of(chosen)):  # the original may have gone, so planning needs the copy
                self.make()
        return self.starts[key].name

    def fingerprints(self) -> dict[str, str]:
        """Return a hash of each model's files, by its key."""
        return {key: _fingerprint_of(start.name) for key, start in self.starts.items()}

    def state_dict(self) -> dict[str, dict[str, str]]:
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

    def _with_copies(self, pinned: str) -> str:
        return joined([self._with_copy(part) for part in parts_of(pinned)])

    def _with_copy(self, part: Part) -> Part:
        if part.is_on_hub:
            return part
        origin = locate(str(part))
        is_a_copy = (origin.folder / COPY_NOTE).exists() and origin.folder.parent.name == COPIES
        target = self._folder / (origin.folder.name if is_a_copy else _folder_name(origin))
        self._sources[target] = origin, part.name
        if origin.checkpoint:
            # An adapter cannot do without its base, and loading it will say so. A whole model's export takes from its
            # base the parts that were not trained.
            with suppress(UserError):
                self._with_copies(Recipe.load(origin.checkpoint / "policy").name)
        return Part(part.name, target)

    def _make(self, target: Path) -> None:
        origin, name = self._sources[target]
        if target.exists():
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for leftover in self._folder.glob(".partial_*"):
                shutil.rmtree(leftover, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix=".partial_", dir=self._folder) as scratch:
                partial = Path(scratch, "model")
                copied = [_link_or_copy(origin.folder / file, partial / file) for file in _files_of(origin)]
                (partial / COPY_NOTE).write_text(json.dumps({"original": hidden(name)}), encoding="utf-8")
                partial.rename(target)
        except OSError as error:
            raise RunError(f"cannot keep a copy of {name} in {self._folder}: {error}") from error
        if size := sum(copied):
            log.warning("Copied %s to %s (%.1f GiB), as it cannot be linked from there.", name, target, size / 2**30)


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
    now, then = locate(current).checkpoint, locate(earlier).checkpoint
    if not (now and then):
        return _fingerprint_of(current) == _fingerprint_of(earlier)
    ours, theirs = read_manifest(now), read_manifest(then)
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


def _fingerprint_of(pinned: str) -> str:
    """Hash what decides a model's outputs: its config and samples of its weights, and the same of an adapter's base."""
    digest = hashlib.blake2b(digest_size=8)
    for part in parts_of(pinned):
        if part.is_on_hub:
            digest.update(part.name.encode())
            continue
        origin = locate(str(part))
        for name in [MANIFEST] if origin.checkpoint else _files_of(origin):
            if name.endswith(_WEIGHTS):
                digest.update(sampled_bytes(origin.folder / name))
            elif name in (MANIFEST, "config.json", "adapter_config.json", "tokenizer.json"):
                digest.update((origin.folder / name).read_bytes())
    return digest.hexdigest()


def _folder_name(origin: Origin) -> str:
    """Name a copy so that a folder in which any file has changed gets a new one."""
    stats = {name: (origin.folder / name).stat() for name in _files_of(origin)}
    files = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hash_of(f"{files} {_fingerprint_of(str(origin.folder))}")


def _link_or_copy(source: Path, target: Path) -> int:
    """Return the bytes of weights that had to be copied. Small files always are, as editors rewrite them in place."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix in _WEIGHTS:
        with suppress(OSError):  # another file system, one without links, or another user's file
            os.link(source.resolve(), target)
            return 0
    shutil.copy2(source, target)
    return target.stat().st_size if source.suffix in _WEIGHTS else 0
