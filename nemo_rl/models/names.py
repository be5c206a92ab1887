"""The syntax of a pinned name, which means the same model on every worker and at any later time.

A pinned name is a Hub id with its commit, a URL or an absolute path. If the run has its own copy, which is read in
place of the original, `#copy=FOLDER` follows. A peft adapter's name is followed by `#base=` and the name of its base:

    /models/my-adapter#copy=/results/run/checkpoints/base_models/3f2a#base=Qwen/Qwen3-4B@1cfa9a72
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nemo_rl.checkpoint.base_models import COPIES, COPY_NOTE
from nemo_rl.config.credentials import without_credentials
from nemo_rl.config.expressions import with_variables
from nemo_rl.config.masking import mask
from nemo_rl.remote import is_url

ON_BASE = "#base="

_COPY = "#copy="
# How far above a role's folder `base_models` may be. It is furthest from a checkpoint that has been set aside.
_LEVELS = 4


class Part(NamedTuple):
    """One part of a pinned name: a model, or an adapter without its base."""

    name: str
    copy: Path | None = None

    @property
    def is_on_hub(self) -> bool:
        is_path = self.name.startswith(("/", "${"))  # a stored path may begin with an environment variable
        return not (self.copy or is_path or is_url(self.name))

    def __str__(self) -> str:
        return f"{self.name}{_COPY}{self.copy}" if self.copy else self.name


def parts_of(pinned: str) -> list[Part]:
    """Return the model's own part, and then that of each base."""
    parts = []
    for text in pinned.split(ON_BASE):
        name, _, copy = text.partition(_COPY)
        parts.append(Part(name, Path(copy) if copy else None))
    return parts


def joined(parts: Sequence[Part]) -> str:
    """Return the pinned name that has these parts. It is the inverse of `parts_of`."""
    return ON_BASE.join(map(str, parts))


def without_copies(pinned: str) -> str:
    """Return a name without its copies and its secrets, so that it stays the same when the run is moved."""
    return joined([Part(hidden(part.name)) for part in parts_of(pinned)])


def to_store(pinned: str) -> str:
    """Return a name in the form that is written to a checkpoint.

    A part with a copy is loaded from that copy, so its own name can have its secrets masked. Of the copy, only the
    folder's name is kept, and `relocated` finds it again.
    """
    parts = []
    for part in parts_of(pinned):
        if part.copy:
            parts.append(Part(hidden(part.name), Path(part.copy.name)))
        else:
            parts.append(part)
    return joined(parts)


def hidden(name: str) -> str:
    """Return a path or a URL with its credentials removed and its secrets masked."""
    return mask(without_credentials(name))


def relocated(pinned: str, near: Path) -> str:
    """Turn a name that was stored in the folder `near` into one that is valid now, even if the run has been moved."""
    return joined([_relocated(part, near.resolve()) for part in parts_of(pinned)])


def _relocated(part: Part, near: Path) -> Part:
    """Return one stored part with the folder that now holds its files, if any can be found."""
    stores = [parent / COPIES for parent in near.parents[:_LEVELS]]
    if part.copy:
        for store in stores:
            if (store / part.copy.name).is_dir():
                return Part(part.name, store / part.copy.name)
        return Part(with_variables(part.name))  # the checkpoint was taken out of its run, so it needs the original

    # The name was stored before the run had copies, but the run may have made one since.
    for store in stores:
        for note in sorted(store.glob(f"*/{COPY_NOTE}")):
            if json.loads(note.read_bytes())["original"] == hidden(part.name):
                return Part(part.name, note.parent)
    path = Path(part.name)
    if path.is_absolute() and not path.exists():
        # It may have moved together with the run, in a project's folder. An adapter checks that it has its own base.
        for folder in places_after_a_move(path, near):
            if folder.is_dir():
                return Part(part.name, folder)
    return part


def places_after_a_move(path: Path, near: Path) -> list[Path]:
    """List where `path` may be now, if a folder that held both it and `near` has been moved or renamed."""
    tails = [Path(*path.parts[start:]) for start in range(1, len(path.parts))]
    return [parent / tail for tail in tails for parent in near.parents]
