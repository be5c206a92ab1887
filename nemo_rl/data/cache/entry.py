"""The file that holds one cached result.

It has, in this order:

1. the records of the result's `DiskList`s, which are later read one at a time, as they are needed
2. the result's arrays, which are later memory-mapped
3. the index: a pickle of the rest of the result, and of where the arrays are
4. the trailer: where the index begins, and a checksum of all that precedes it
"""

import io
import mmap
import os
import pickle
import stat
import struct
import tempfile
import time
import weakref
from array import array
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from nemo_rl.data.cache import cleaning
from nemo_rl.data.cache.hidden_values import HiddenValues
from nemo_rl.data.disk_list import DiskList

_TRAILER = struct.Struct("<Q16s")
_ALIGNMENT = 64  # of an array within the file
_BLOCK_BYTES = 1 << 20
_MARKING_SECONDS = 3600  # how often a run renews the time of a file that it is reading


class UntrustedEntry(Exception):
    """Another user may have written an entry. Loading its pickles would run any code that they put there."""


class _Index(NamedTuple):
    pickled: bytes  # the result, without its records and arrays
    arrays: list[tuple[int, int]]  # the start and the size of each
    placeholders: list[bytes]  # those that stand for hidden values anywhere in the file


def read_entry(file: Path, key: bytes) -> Any | None:
    """Return what `write_entry` has stored, or None. A file that is damaged is removed, to be written again.

    Raises:
        UntrustedEntry: The file is another user's, or others can write to it. It is left alone.
    """
    try:
        opened = _OpenEntry(file)
        _require_trusted(os.fstat(opened.descriptor))
        index = opened.checked_index(key)
    except PermissionError as error:
        raise UntrustedEntry("it belongs to another user") from error
    except OSError:  # usually, there is no such file
        return None
    if index:
        opened.hidden = HiddenValues.behind(index.placeholders, key)
    if not (index and opened.hidden):
        with suppress(OSError):
            file.unlink()
        return None
    opened.mark_as_used()
    mapped = memoryview(mmap.mmap(opened.descriptor, 0, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ))
    arrays = [mapped[start : start + size] for start, size in index.arrays]
    return _Unpickler(opened.hidden.restore(index.pickled), arrays, opened, file.parent).load()


def write_entry(file: Path, key: bytes, result: Any) -> None:
    """Store a result. The file gets its name only when it is whole, so any number of processes may write at once."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # only its owner should be able to plant a pickle
    cleaning.remove_unused_files(file.parent)
    descriptor, name = tempfile.mkstemp(prefix=f"{file.name}.", suffix=".partial", dir=file.parent)
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb", buffering=_BLOCK_BYTES) as stream:
            _Writer(stream, key).write_all(result)
        # On a network file system, replacing a file would take it from the runs that are reading it.
        if not file.exists():
            partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _require_trusted(status: os.stat_result) -> None:
    if status.st_uid not in (os.geteuid(), 0):
        raise UntrustedEntry("it belongs to another user")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise UntrustedEntry("other users can write to it")


class _Writer:
    """Writes the parts of an entry, and keeps their checksum."""

    def __init__(self, stream: IO[bytes], key: bytes) -> None:
        self._stream = stream
        self._position = 0
        self._checksum = xxhash.xxh3_128(key)
        self._hidden = HiddenValues.of_this_process(key)

    def write_all(self, result: Any) -> None:
        """Write the whole file."""
        pickled = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        pickler = pickle.Pickler(pickled, protocol=5, buffer_callback=buffers.append)
        pickler.persistent_id = self._write_if_a_list  # type: ignore[method-assign]
        pickler.dump(result)

        arrays = []
        for buffer in buffers:
            self._write(bytes(-self._position % _ALIGNMENT))
            arrays.append((self._position, buffer.raw().nbytes))
            self._write(buffer.raw())
        rest = self._hidden.replace(pickled.getvalue())
        index_start = self._position
        self._write(pickle.dumps(_Index(rest, arrays, self._hidden.used_placeholders)))
        self._checksum.update(index_start.to_bytes(8))
        self._stream.write(_TRAILER.pack(index_start, self._checksum.digest()))

    def _write_if_a_list(self, value: Any) -> tuple[np.ndarray, str] | None:
        """Write the records of a `DiskList`, and return what is pickled in its place. None means any other value."""
        if not isinstance(value, DiskList):
            return None
        offsets = array("q", [self._position])
        for record in value.pickled_records():
            self._write(self._hidden.replace(record))
            offsets.append(self._position)
        return np.asarray(offsets), value.digest

    def _write(self, data: bytes | memoryview) -> None:
        self._position += self._stream.write(data)
        self._checksum.update(data)


class _OpenEntry:
    """An entry's file, which stays open for as long as a list reads its records."""

    def __init__(self, file: Path) -> None:
        self.descriptor = os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.hidden: HiddenValues | None = None
        self._marked_at = 0.0

    def mark_as_used(self) -> None:
        """Keep other launches from removing the file, which on a network file system would take it from this one."""
        self._marked_at = time.time()
        with suppress(OSError):  # a cache that is read-only loses no files
            os.utime(self.descriptor)

    def checked_index(self, key: bytes) -> _Index | None:
        """Return the index, or None if any byte of the file is not as it was written for this key."""
        end = os.fstat(self.descriptor).st_size - _TRAILER.size
        if end < 0:
            return None
        index_start, expected = _TRAILER.unpack(os.pread(self.descriptor, _TRAILER.size, end))
        checksum = xxhash.xxh3_128(key)
        for start in range(0, end, _BLOCK_BYTES):  # not through the map, whose pages would stay in this process
            checksum.update(os.pread(self.descriptor, min(_BLOCK_BYTES, end - start), start))
        checksum.update(index_start.to_bytes(8))
        if checksum.digest() != expected:
            return None
        return pickle.loads(os.pread(self.descriptor, end - index_start, index_start))

    def read(self, start: int, size: int) -> bytes:
        """Return one pickled record."""
        assert self.hidden
        if time.time() - self._marked_at > _MARKING_SECONDS:
            self.mark_as_used()
        return self.hidden.restore(os.pread(self.descriptor, size, start))


class _Unpickler(pickle.Unpickler):
    """Rebuilds a result, with lists that read their records from the entry's file."""

    def __init__(self, pickled: bytes, arrays: list[memoryview], entry: _OpenEntry, folder: Path) -> None:
        super().__init__(io.BytesIO(pickled), buffers=arrays)
        self._entry = entry
        self._folder = folder

    def persistent_load(self, stored: tuple[np.ndarray, str]) -> DiskList[Any]:
        offsets, digest = stored
        return DiskList.in_file(self._entry, offsets, digest, self._folder)
