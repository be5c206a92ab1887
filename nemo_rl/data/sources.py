"""Opening a data set by its name in the config.

The name may be a file, a glob, a folder, a URL, a Hub id, a generated data set or a reference to a Python object.
"""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from nemo_rl.config import objects
from nemo_rl.config.data import ENVIRONMENT_TASKS, DataConfig
from nemo_rl.data import arithmetic, reasoning_gym
from nemo_rl.data.file_rows import DatasetRows, FileRows, hashes_of
from nemo_rl.data.files import EXTENSIONS, RawRow, extension_of
from nemo_rl.data.in_memory import read_object
from nemo_rl.data.readers.limits import check_object
from nemo_rl.data.readers.xlsx_rows import sheet_names
from nemo_rl.data.splits import (
    VALIDATION_SPLITS,
    SplitFiles,
    plainly_names_a_split,
    sort_into_splits,
    splits_in_path,
    stem_of,
    usual_name,
)
from nemo_rl.errors import UserError
from nemo_rl.remote import cache_folder, is_url, list_files
from nemo_rl.user_code import UserCode
from nemo_rl.user_options import call_by_name, validated

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (*EXTENSIONS, ".txt", ".xls", ".gz", ".zst", ".zip")
# What `datasets` and LLaMA-Factory keep beside rows: descriptions, and the results of earlier calls to `map`.
_NOT_ROWS = re.compile(r"dataset_infos?\.json|dataset_dict\.json|cache-[0-9a-f]{16}.*\.arrow")
# Of a cross-validation. A folder such as split0 holds one too, whereas a file of that name is a shard.
_FOLD = re.compile(r"(?<![a-z])(?:fold|(?:split|seed|cv)(?=[-_ ]?\d+/))[-_ ]?(\d+)", re.IGNORECASE)
_MAX_LISTED = 8


@dataclass(frozen=True)
class Source:
    """The rows of a data set, as either `rows` or `splits`. Files are read as their rows are taken."""

    rows: Iterable[RawRow] = ()
    splits: Mapping[str, Iterable[RawRow]] = field(default_factory=dict)
    uses_subset: bool = False
    # Why it is not safe to train on `rows`, or on the split "train". They can still be validated on or searched.
    training_refusal: str | None = None


class _Splits(dict[str, Iterable[RawRow]]):
    """Splits by their usual names, which also answer to other spellings, such as "training" for "train"."""

    def __missing__(self, name: str) -> Iterable[RawRow]:
        if name not in self:
            raise KeyError(name)
        return self[usual_name(name)]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or super().__contains__(usual_name(str(name)))


_environment_tasks: list[Callable[[], Source]] = []  # of the environments that are open, the newest last


@contextmanager
def as_environment_tasks(open_tasks: Callable[[], Source]) -> Iterator[None]:
    """Have the name `generated:environment` stand for an environment's own tasks during the block."""
    _environment_tasks.append(open_tasks)
    try:
        yield
    finally:
        _environment_tasks.remove(open_tasks)


def open_source(name: str, subset: str | None = None) -> Source:
    """Find the data set that `name` stands for. `subset` chooses among the configurations of one from the Hub."""
    if objects.is_reference(name):
        return _open_object(name)
    if name in arithmetic.SETS:
        return Source(splits=arithmetic.splits(name))
    if name.startswith(reasoning_gym.PREFIX):
        return Source(splits=reasoning_gym.splits(name))
    if name == ENVIRONMENT_TASKS:
        if not _environment_tasks:
            raise UserError(f"{name}: only the environments openenv and verifiers have tasks of their own")
        return _environment_tasks[-1]()
    if name.startswith("generated:"):
        raise UserError(
            f"{name}: the generated data sets are {', '.join(arithmetic.SETS)} and {reasoning_gym.PREFIX}TASK"
        )
    if not name.strip():  # as a path, this would be the working directory
        raise UserError("the name is empty")
    if is_url(name):
        return _open_url(name)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if path.is_dir():
        if _is_saved_dataset(path):
            return _open_saved_dataset(path)
        if _is_hub_copy(path):
            return _open_with_datasets(str(path), subset)
        return _open_folder(str(path), [str(file) for file in sorted(path.rglob("*")) if not file.is_dir()])
    if path.exists():
        return _open_file(path)
    if _HUB_ID.fullmatch(name) and not name.lower().endswith(_FILE_SUFFIXES):
        return _open_with_datasets(name, subset)
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    if files := [str(match) for match in matches if not match.is_dir()]:
        return _open_glob(str(path), files)
    raise UserError(f"{name}: no such file or folder (the working directory is {Path.cwd()})")


def can_be_read_twice(name: str) -> bool:
    """Return whether a data set still has its rows after they have been read, unlike a generator or a pipe."""
    if not objects.is_reference(name):
        return not Path(name).is_fifo()
    data = objects.resolve(name).value
    splits = data.values() if isinstance(data, Mapping) else [data]
    return not any(isinstance(split, Iterator) for split in splits)


def open_custom(name: str, config: DataConfig, tokenizer: Any) -> Source:
    """Return the rows that the user's class or function makes of a source."""
    if objects.is_reference(name):
        raise UserError("data.dataset_class reads a path, and this data is an object. Pass the rows as you want them.")
    code = UserCode.read(str(config.dataset_class), "data.dataset_class")
    offered = {"path": name, "data_files": [name], "tokenizer": tokenizer, "processor": None, "config": config}

    def rows() -> Iterator[RawRow]:
        with code.blamed("data.dataset_class"):
            reader = code.load()
            options = validated(reader, config.dataset_kwargs, "data.dataset_kwargs", offered)
            dataset = call_by_name(reader, offered, options)
            # A torch data set need not raise IndexError at its end.
            items = dataset if isinstance(dataset, Iterable) else map(dataset.__getitem__, range(len(dataset)))
            for number, item in enumerate(items, 1):
                location = f"{name}, row {number}"
                check_object(item, location)
                yield RawRow(item, location)

    return Source(rows())


def _open_object(reference: str) -> Source:
    """Open a data set that was given as a Python object."""
    data = objects.resolve(reference).value
    name = objects.readable(reference)
    if isinstance(data, Mapping):  # a `DatasetDict`
        return Source(splits={str(split): read_object(rows, f"{name} ({split})") for split, rows in data.items()})
    return Source(read_object(data, name))


def _open_file(path: Path) -> Source:
    """Open a local file. The sheets of a workbook that has several are its splits."""
    sheets = sheet_names(path, str(path)) if extension_of(path.name) == ".xlsx" else []
    if len(sheets) < 2:
        return Source(FileRows([str(path)], sheet=sheets[0] if sheets else None))
    names = [usual_name(sheet) for sheet in sheets]
    if len(set(names)) < len(names):
        names = sheets
    splits = _Splits()
    for name, sheet in zip(names, sheets, strict=True):
        splits[name] = FileRows([str(path)], sheet=sheet)
    return Source(splits=splits)


def _open_url(url: str) -> Source:
    """Open a remote file, glob or folder."""
    files = list_files(url)
    if files == [url]:
        return Source(FileRows(files))
    if glob.has_magic(url):
        return _open_glob(url, files)
    return _open_folder(url, files)


def _open_folder(folder: str, files: list[str]) -> Source:
    """Open the data files of a local or remote folder, divided into the splits that their paths name."""
    paths = _data_files(folder, files)
    if not paths:
        raise UserError(f"{folder}: no file in this folder ends in one of {', '.join(EXTENSIONS)}")
    found = sort_into_splits(paths, PurePosixPath(folder).name)
    refusal = _why_not_to_train(folder, found, paths)
    if not found.splits:
        notice = f"Reading {_listed(paths.values())} from {folder}."
        return Source(FileRows(list(paths), notice), training_refusal=refusal)
    groups = dict(found.splits)
    others = found.unnamed + found.unclear
    for file in others:
        groups.setdefault(_own_split(paths[file]), []).append(file)
    splits = _Splits()
    for split, members in groups.items():
        notice = f"Reading the split {split!r} of {folder} from {_listed(paths[file] for file in members)}."
        if split == "train" and found.held_out:
            notice += f" Held out by their names: {_listed(paths[file] for file in found.held_out)}."
        if split in found.splits and others:
            notice += (
                f" No split is clear from the paths of {_listed(paths[file] for file in others)}, which are not read."
            )
        splits[split] = FileRows(members, notice)
    return Source(splits=splits, training_refusal=refusal)


def _why_not_to_train(folder: str, found: SplitFiles, paths: dict[str, PurePosixPath]) -> str | None:
    """Return a message that lists the files, if their names do not settle which of them are for training."""
    unclear = found.unclear
    trained = found.splits.get("train", [])
    if found.unnamed and not found.held_out and not any(plainly_names_a_split(paths[file]) for file in trained):
        unclear = unclear + trained  # beside cooking.jsonl, training_tips.jsonl may be a topic and not a split
    folds = {fold for file in trained for fold in _FOLD.findall(str(paths[file]))}
    if len(folds) > 1 and found.held_out:
        return (
            f"{folder} has several folds, and the held-out rows of one are training rows of the others: "
            f"{_listed(paths[file] for file in trained)}. Name the folder or the files of one fold."
        )
    if unclear:
        return (
            f"{folder}: it is not clear which split these files belong to: {_listed(paths[file] for file in unclear)}. "
            f"The folder has {_listed(paths.values())}. List the files to train on, or move them into folders named "
            "train and test."
        )
    if found.splits and not trained:
        return (
            f"{folder} has no split 'train', and by their names these files are not for training: "
            f"{_listed(paths[file] for file in found.held_out)}. The folder has {_listed(paths.values())}. "
            f"List the files to train on, or name a split or a file in data.dataset_key."
        )
    return None


def _own_split(path: PurePosixPath) -> str:
    """Return the name under which a file that is in no usual split can still be asked for."""
    stem = stem_of(path.name)
    if usual_name(stem) in ("train", *VALIDATION_SPLITS):  # as in test/train/train.jsonl, which must not join "train"
        return str(path.with_name(stem))
    return stem


def _open_glob(pattern: str, files: list[str]) -> Source:
    """Open the files that a glob matches. It has no splits, and must not bring held-out files into training unasked."""
    folder = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
    paths = {file: _path_within(folder, file) for file in files}
    found = sort_into_splits(paths, PurePosixPath(folder).name)
    asked_for = splits_in_path(_path_within(folder, pattern))
    suspects = list(found.unclear)
    for split, members in found.splits.items():
        if split != "train" and split not in asked_for:
            suspects += members
    refusal = None
    if suspects:
        refusal = (
            f"{pattern} also matches files that by their names may not be for training: {_listed(suspects)}. "
            "Narrow the pattern, or list the files to train on."
        )
    notice = f"Reading {_listed(files)} for {pattern}."
    return Source(FileRows(files, notice), training_refusal=refusal)


def _data_files(folder: str, files: list[str]) -> dict[str, PurePosixPath]:
    """Return the files that hold rows, each with its path within the folder."""
    paths = {file: _path_within(folder, file) for file in files}
    saved_folders = {path.parent for path in paths.values() if path.name == "dataset_info.json"}
    kept = {}
    for file, path in paths.items():
        # Excel keeps ~$a.xlsx while a.xlsx is open.
        is_hidden = any(part.startswith((".", "~$")) for part in path.parts)
        is_saved_state = path.name == "state.json" and path.parent in saved_folders
        if extension_of(file) and not (is_hidden or is_saved_state or _NOT_ROWS.fullmatch(path.name)):
            kept[file] = path
    return kept


def _path_within(folder: str, file: str) -> PurePosixPath:
    return PurePosixPath(file.removeprefix(folder.rstrip("/") + "/"))


def _listed(paths: Iterable[str | PurePosixPath]) -> str:
    """Join paths for a message, leaving out the middle of a long list."""
    names = [str(path) for path in paths]
    if len(names) <= _MAX_LISTED:
        return ", ".join(names)
    return f"{', '.join(names[: _MAX_LISTED - 2])}, ..., {names[-1]} ({len(names)} in all)"


def _is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote this folder, for a `Dataset` or a `DatasetDict`."""
    if (folder / "dataset_dict.json").is_file():
        return True
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _open_saved_dataset(folder: Path) -> Source:
    """Open a folder that `save_to_disk` wrote."""
    import datasets

    try:
        # A format that was set before saving would turn values into tensors, and hide the other columns.
        saved = datasets.load_from_disk(str(folder)).with_format(None)
    except Exception as error:  # its errors, Arrow's and the JSON parser's share no base class
        raise UserError(f"{folder}: cannot be loaded as a data set written by save_to_disk: {error}") from error

    def rows(dataset: Any, name: str) -> DatasetRows:
        files = [Path(file["filename"]).name for file in dataset.cache_files]
        return DatasetRows(dataset, name, notice=f"Reading {_listed(files)} from {name}.")

    if isinstance(saved, datasets.DatasetDict):
        return Source(splits={str(split): rows(dataset, str(folder / split)) for split, dataset in saved.items()})
    return Source(rows(saved, str(folder)))


def _is_hub_copy(folder: Path) -> bool:
    """Whether a data set card says which files make up each subset and split."""
    card = folder / "README.md"
    return card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes()) is not None


def _open_with_datasets(name: str, subset: str | None) -> Source:
    """Open a data set on the Hub, or a local copy of one, with `datasets.load_dataset`."""
    import datasets

    try:
        cache_dir = _arrow_folder(name, subset) if Path(name).is_dir() else None
        splits = datasets.load_dataset(name, subset, cache_dir=cache_dir)
    except Exception as error:  # the library, the Hub client and the network share no base class
        if subset is not None and "['default']" in str(error):  # it has no subsets; another source in the run may
            return _open_with_datasets(name, None)
        if isinstance(error, ValueError) and "config" in str(error).lower():
            raise UserError(f"{name}: set data.subset to one of its configurations. {error}") from error
        what = "cannot be loaded" if Path(name).exists() else "not a local path, and loading it from the Hub failed"
        raise UserError(f"{name}: {what}: {error.__cause__ or error}") from error
    rows = {str(split): DatasetRows(dataset, f"{name} ({split})") for split, dataset in splits.items()}
    return Source(splits=rows, uses_subset=subset is not None)


def _arrow_folder(folder: str, subset: str | None) -> str:
    """Return where `datasets` is to keep its conversion of a local copy. On its own, it tells files by their times."""
    import datasets

    splits = datasets.load_dataset_builder(folder, subset).config.data_files
    hashes = hashes_of([Path(file) for files in splits.values() for file in files])
    return str(cache_folder("datasets") / hashlib.sha256(repr(hashes).encode()).hexdigest()[:32])
