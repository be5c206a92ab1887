"""Finding the copy of a library that a recipe runs on, and its version. Its files are read, and never imported."""

import os
import re
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from nemo_rl.config.files import read_text

_NUMBER = r"\d+\.\d+(?:\.\d+)?"
_FILES_WITH_PINS = ("requirements.txt", "pyproject.toml", "setup.py")


class Installation(NamedTuple):
    """One sign of which version of a library is in use."""

    package: str
    version: str
    folder: Path | None  # the package's source, which a pin does not have
    origin: str  # where the version was read, for the report
    is_checkout: bool = False


def find_installations(packages: Sequence[str], recipe: Path) -> Iterator[Installation]:
    """Yield the copies of a library, the likeliest first.

    The folders around the recipe come first, and then those around the working folder. In each, a checkout comes
    before a virtual environment, and that before a pinned requirement. This Python's own packages come last.
    """
    for root in dict.fromkeys([*_project_folders(recipe.absolute().parent), *_project_folders(Path.cwd())]):
        for package in packages:
            yield from _source(root / package)
            for folder in sorted(root.glob(f".venv/lib/python*/site-packages/{package}")):
                yield from _source(folder)
            yield from _pins(root, package)
    for package in packages:
        spec = find_spec(package)
        if spec and spec.origin:
            yield from _source(Path(spec.origin).parent)


def _project_folders(start: Path) -> Iterator[Path]:
    """Yield a folder and those above it, up to the root of its git repository."""
    for folder in (start, *start.parents):
        yield folder
        if os.path.exists(folder / ".git"):  # noqa: PTH110 (Path.exists raises in a folder that may not be read)
            return


def _source(folder: Path) -> Iterator[Installation]:
    """Yield the package in a folder, if there is one that states its version."""
    if not _text(folder / "__init__.py"):
        return
    records = " ".join(record.name for record in folder.parent.glob(f"{folder.name}-*.dist-info"))
    places = [
        (records, rf"-({_NUMBER})"),
        (_text(folder / "version" / "version"), rf"^({_NUMBER})"),
        (_text(folder.parent / "VERSION"), rf"^({_NUMBER})"),
        (_text(folder.parent / "pyproject.toml"), rf"""(?m)^version = ["']({_NUMBER})"""),
        (_text(folder / "__init__.py"), rf"""(?m)^__version__ = ["']({_NUMBER})"""),
    ]
    for text, pattern in places:
        if found := re.search(pattern, text):
            origin = f"the installed package {folder}" if records else f"the checkout {folder.parent}"
            yield Installation(folder.name, found[1], folder, origin, is_checkout=not records)
            return


def _pins(root: Path, package: str) -> Iterator[Installation]:
    """Yield the version that a project requires exactly, as in `trl[vllm]==0.18.0`."""
    name = package.replace("_", "[-_]")
    for file in _FILES_WITH_PINS:
        if found := re.search(
            rf"""(?m)^(?:[^#\n]*["'])?{name}(?:\[[\w, -]*\])? *== *({_NUMBER})""", _text(root / file)
        ):
            yield Installation(package, found[1], None, str(root / file))


def _text(path: Path) -> str:
    """Return a file's text, or nothing if it is not there."""
    return read_text(path) if os.path.isfile(path) else ""  # noqa: PTH113 (as above)
