"""The hidden folder in which an export is written, so that it appears whole or not at all."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_MARK = "nemo-rl-partial"


@contextmanager
def partial_folder(out: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes `out` if the block ends normally."""
    with scratch_folder(out.parent, out.name) as folder:
        yield folder
        folder.replace(out)


@contextmanager
def scratch_folder(parent: Path, name: str) -> Iterator[Path]:
    """Yield an empty hidden folder in `parent`, and remove it after the block.

    The writer holds a lock, which the system releases if it is killed. So a folder whose lock is free is abandoned,
    and is removed by the next export beside it.
    """
    parent.mkdir(parents=True, exist_ok=True)
    for other in parent.glob(f".*.{_MARK}"):
        # The lock or the removal fails if the folder is still being written, or is another user's.
        with suppress(OSError), FileLock(_lock_of(other), timeout=0):
            _remove(other)
    folder = parent / f".{name}.{uuid.uuid4().hex[:12]}.{_MARK}"
    with FileLock(_lock_of(folder)):  # before the folder exists, so that no other export finds it unlocked
        try:
            folder.mkdir()
            yield folder
        finally:
            _remove(folder)


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    _lock_of(folder).unlink(missing_ok=True)
