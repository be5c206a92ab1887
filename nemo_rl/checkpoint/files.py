"""Getting a file onto the disk, and knowing later whether it is still the same."""

import os
from pathlib import Path

import xxhash

Checksums = dict[Path, str]


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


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
