"""Getting a file onto the disk, and knowing later whether it is still the same."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

Checksums = dict[Path, str]

_READERS = 8


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def checksums(paths: Sequence[Path]) -> dict[Path, str | OSError]:
    """Read files side by side, and return each one's checksum, or the error that reading it gave."""

    def read(path: Path) -> str | OSError:
        try:
            return checksum(path)
        except OSError as error:
            return error

    with ThreadPoolExecutor(_READERS, "checksum") as threads:
        return dict(zip(paths, threads.map(read, paths), strict=True))


def seal(path: Path) -> str:
    """Flush a file and return its checksum. The machine that wrote it does this, as it has the file in its cache."""
    flush(path)
    return checksum(path)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
