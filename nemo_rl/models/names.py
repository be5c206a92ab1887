"""The form of a pinned name, which means the same model on every worker and at any later time.

It is a Hub id with its commit, a URL or an absolute path. `#copy=FOLDER` may follow, which is a run's own copy and is
read in place of the original. After a peft adapter's name, `#base=` begins that of its base.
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
_LEVELS = 4  # from a role's folder up to the checkpoints' folder, by way of one that has been set aside


class Part(NamedTuple):
    """One folder of files: a model, or an adapter without its base."""

    name: str
    copy: Path | None = None

    @property
    def is_on_hub(self) -> bool:
        return not (self.copy or self.name.startswith(("/", "${")) or is_url(self.name))

    def __str__(self) -> str:
        return f"{self.name}{_COPY}{self.copy}" if self.copy else self.name


def parts_of(pinned: str) -> list[Part]:
    """Return the model's own part, and then that of each base."""
    pairs = (text.partition(_COPY) for text in pinned.split(ON_BASE))
    return [Part(name, Path(copy) if copy else None) for name, _, copy in pairs]


def joined(parts: Sequence[Part]) -> str:
    return ON_BASE.join(map(str, parts))


def without_copies(pinned: str) -> str:
    """Return what a name is known by, wherever the run is."""
    return joined([Part(hidden(part.name)) for part in parts_of(pinned)])


def to_store(pinned: str) -> str:
    """Return a name as files hold it. Where a copy stands for the model, its paths give away no hidden value."""
    parts = [Part(hidden(name), Path(copy.name)) if copy else Part(name) for name, copy in parts_of(pinned)]
    return joined(parts)


def hidden(name: str) -> str:
    return mask(without_credentials(name))


def relocated(pinned: str, near: Path) -> str:
    """Return a name that was stored in the folder `near` as it is valid now, wherever the run has been moved."""
    return joined([_relocated(part, near.resolve()) for part in parts_of(pinned)])


def _relocated(part: Part, near: Path) -> Part:
    stores = [parent / COPIES for parent in near.parents[:_LEVELS]]
    if part.copy:
        copies = [store / part.copy.name for store in stores]
    else:  # the name is from before the run had copies
        notes = [note for store in stores for note in sorted(store.glob(f"*/{COPY_NOTE}"))]
        copies = [note.parent for note in notes if json.loads(note.read_bytes())["original"] == hidden(part.name)]
    path = Path(part.name)
    if path.is_absolute() and not path.exists() and not part.copy:
        # It may have moved together with the run, in a project's folder. An adapter checks that it has its own base.
        copies += places_after_a_move(path, near)
    copy = next((copy for copy in copies if copy.is_dir()), None)
    if part.copy and not copy:  # the checkpoint was taken out of its run, so it needs the original
        return Part(with_variables(part.name))
    return Part(part.name, copy)


def places_after_a_move(path: Path, near: Path) -> list[Path]:
    """List where `path` may be now, if it was moved in one folder with what is now at `near`."""
    tails = [Path(*path.parts[start:]) for start in range(1, len(path.parts))]
    return [parent / tail for tail in tails for parent in near.parents]
