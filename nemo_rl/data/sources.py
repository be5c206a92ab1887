"""From a name in the config to rows: a file, a glob, a folder, a URL, a Hub id, a generator or the user's class."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from nemo_rl.config.data import DataConfig
from nemo_rl.data import arithmetic, reasoning_gym
from nemo_rl.data.files import EXTENSIONS, Row, checked_row, extension_of, read_file
from nemo_rl.errors import UserError
from nemo_rl.remote import fetch_file, is_url, list_files
from nemo_rl.user_code import UserCode, call_by_name

VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "test")
_SPLIT_WORD = re.compile(rf"(?<![a-z])(train|{'|'.join(VALIDATION_SPLITS)})(?![a-z])")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (*EXTENSIONS, ".txt", ".xlsx", ".arrow", ".gz", ".zst", ".zip")


@dataclass(frozen=True)
class Source:
    """Has either `rows` or `splits`. Files are read as their rows are taken, and only once."""

    rows: Iterable[Row] = ()
    splits: Mapping[str, Iterable[Row]] = field(default_factory=dict)
    uses_subset: bool = False
    strays: Sequence[str] = ()  # a folder's files that are in no usual split


def open_source(name: str, subset: str | None = None) -> Source:
    if name in arithmetic.SETS:
        return Source(splits=arithmetic.splits(name))
    if name.startswith(reasoning_gym.PREFIX):
        return Source(splits=reasoning_gym.splits(name))
    if name.startswith("generated:"):
        raise UserError(
            f"{name}: the generated data sets are {', '.join(arithmetic.SETS)} and {reasoning_gym.PREFIX}TASK"
        )
    if not name.strip():  # as a path, this would be the working directory
        raise UserError("the name is empty")
    if is_url(name):
        urls = list_files(name)
        is_folder = urls != [name] and not glob.has_magic(name)
        return _open_folder(name, urls) if is_folder else Source(_read_files(urls))
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if path.is_dir():
        if _is_hub_copy(path):
            return _open_with_datasets(str(path), subset)
        return _open_folder(str(path) * (path != Path()), [str(file) for file in sorted(path.rglob("*"))])
    if path.exists():
        return Source(read_file(path))
    if _HUB_ID.fullmatch(name) and not name.lower().endswith(_FILE_SUFFIXES):
        return _open_with_datasets(name, subset)
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    if files := [str(match) for match in matches if not match.is_dir()]:
        return Source(_read_files(files))
    raise UserError(f"{name}: no such file or folder (the working directory is {Path.cwd()})")


def open_custom(name: str, config: DataConfig, tokenizer: Any) -> Source:
    """The rows that the user's class or function makes of a source."""
    code = UserCode.read(str(config.dataset_class), "data.dataset_class")
    offered = {"path": name, "data_files": [name], "tokenizer": tokenizer, "processor": None, "config": config}

    def rows() -> Iterator[Row]:
        with code.blamed("data.dataset_class"):
            dataset = call_by_name(code.load(), offered, config.dataset_kwargs, "data.dataset_kwargs")
            # A torch data set need not raise IndexError at its end.
            items = dataset if isinstance(dataset, Iterable) else map(dataset.__getitem__, range(len(dataset)))
            for number, item in enumerate(items, 1):
                yield checked_row(item, f"{name}, row {number}")

    return Source(rows())


def _read_files(files: list[str]) -> Iterator[Row]:
    for file in files:
        yield from read_file(fetch_file(file) if is_url(file) else Path(file), file)


def _open_folder(folder: str, files: list[str]) -> Source:
    splits = defaultdict(list)
    for file in files:
        relative = PurePosixPath(file.removeprefix(folder).lstrip("/"))
        if extension_of(file) and not any(part.startswith(".") for part in relative.parts):
            words = _SPLIT_WORD.findall(str(relative).lower())
            splits[words[-1] if words else relative.name[: -len(extension_of(file))]].append(file)
    if not splits:
        raise UserError(f"{folder}: no file in this folder ends in one of {', '.join(EXTENSIONS)}")
    if splits.keys().isdisjoint(("train", *VALIDATION_SPLITS)):
        return Source(_read_files([file for files in splits.values() for file in files]))
    strays = [file for split, files in splits.items() if split not in ("train", *VALIDATION_SPLITS) for file in files]
    return Source(splits={split: _read_files(files) for split, files in splits.items()}, strays=strays)


def _is_hub_copy(folder: Path) -> bool:
    """Whether a data set card says which files make up each subset and split."""
    card = folder / "README.md"
    return card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes()) is not None


def _open_with_datasets(name: str, subset: str | None) -> Source:
    import datasets

    try:
        splits = datasets.load_dataset(name, subset)
    except Exception as error:  # the library, the Hub client and the network share no base class
        if subset is not None and "['default']" in str(error):  # it has no subsets; another source in the run may
            return _open_with_datasets(name, None)
        if isinstance(error, ValueError) and "config" in str(error).lower():
            raise UserError(f"{name}: set data.subset to one of its configurations. {error}") from error
        what = "cannot be loaded" if Path(name).exists() else "not a local path, and loading it from the Hub failed"
        raise UserError(f"{name}: {what}: {error.__cause__ or error}") from error
    rows = {str(split): _numbered(dataset, f"{name} ({split})") for split, dataset in splits.items()}
    return Source(splits=rows, uses_subset=subset is not None)


def _numbered(dataset: Iterable[dict[str, Any]], name: str) -> Iterator[Row]:
    for number, values in enumerate(dataset, 1):
        yield Row(values, f"{name}, row {number}")
