"""Flushing files to disk, and checksums that later show whether they have changed."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

Checksums = dict[Path, str]

_READER_THREADS = 8


def checksum(path: Path) -> str:
    """Return the XXH3 hash of a file's contents."""
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def checksums(paths: Sequence[Path]) -> dict[Path, str | OSError]:
    """Read files in parallel, and return each one's checksum, or the error that reading it raised."""

    def read(path: Path) -> str | OSError:
        try:
            return checksum(path)
        except OSError as error:
            return error

    with ThreadPoolExecutor(_READER_THREADS, "checksum") as threads:
        return dict(zip(paths, threads.map(read, paths), strict=True))


def seal(path: Path) -> str:
    """Flush a file and return its checksum. Call this on the machine that wrote it, which still has it cached."""
    flush(path)
    return checksum(path)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
