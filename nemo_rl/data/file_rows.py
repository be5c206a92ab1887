"""Rows that depend on nothing but the bytes of some files, so that the cache can know them without reading them."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_rl.checkpoint.files import checksums
from nemo_rl.data.files import RawRow, read_file
from nemo_rl.remote import fetch_file, is_url

log = logging.getLogger("nemo_rl")


class FileRows:
    """The rows of local or remote files. The notice is logged only if these rows are really used."""

    def __init__(self, files: list[str], notice: str | None = None, sheet: str | None = None) -> None:
        self._files = files
        self._notice = notice
        self._sheet = sheet
        self._copies: dict[str, Path] = {}  # of the remote files that have been fetched

    def __iter__(self) -> Iterator[RawRow]:
        if self._notice:
            log.warning("%s", self._notice)
        for file in self._files:
            yield from read_file(self._local_path(file), file, self._sheet)

    def is_only_files(self) -> bool:
        """Return whether `contents` stands for the rows. It does not for a pipe, which hashing would empty."""
        return all(path.is_file() for path in self._local_paths())

    def contents(self) -> Any:
        """Return all that decides the rows and their messages."""
        return [self._files, self._notice, self._sheet, hashes_of(self._local_paths())]

    def _local_paths(self) -> list[Path]:
        return [self._local_path(file) for file in self._files]

    def _local_path(self, file: str) -> Path:
        if not is_url(file):
            return Path(file)
        if file not in self._copies:
            self._copies[file] = fetch_file(file)
        return self._copies[file]


class DatasetRows:
    """The rows of a `datasets.Dataset` that has just been loaded, and so is exactly what its Arrow files hold."""

    def __init__(self, dataset: Any, name: str, notice: str | None = None) -> None:
        self._dataset = dataset
        self._name = name
        self._notice = notice

    def __iter__(self) -> Iterator[RawRow]:
        if self._notice:
            log.warning("%s", self._notice)
        for number, values in enumerate(self._dataset, 1):
            yield RawRow(values, f"{self._name}, row {number}")

    def is_only_files(self) -> bool:
        """Return whether `contents` stands for the rows. A column that is decoded, as images are, may hold paths."""
        return bool(self._dataset.cache_files) and "decode=True" not in repr(self._dataset.features)

    def contents(self) -> Any:
        """Return all that decides the rows and their messages."""
        paths = [Path(file["filename"]) for file in self._dataset.cache_files]
        return [self._name, self._notice, repr(self._dataset.features), hashes_of(paths)]


def hashes_of(paths: list[Path]) -> list[str]:
    """Return a hash of each file's bytes. A file that cannot be read gives its error, which its reader will report."""
    return [str(checksum) for checksum in checksums(paths).values()]
