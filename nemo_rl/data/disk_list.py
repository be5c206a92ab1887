"""Rows on disk, so that memory does not grow with a data set's text."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import xxhash

from nemo_rl.errors import UserError

T = TypeVar("T")
U = TypeVar("U")

_CHUNK_ROWS = 512
_CHUNK_BYTES = 2 << 20


class RecordFile(Protocol):
    """A file with the pickled records of a `DiskList`."""

    def read(self, start: int, size: int) -> bytes:
        """Return the record that has these bytes of the file."""


class DiskList(Sequence[T], Generic[T]):
    """A read-only list whose records are pickled into a temporary file, or the cache's. Only offsets are in memory.

    Attributes:
        digest: Lists with the same digest have the same records.
        cache_folder: Where passes over this list are cached, if it holds a run's data. Lists made from it inherit that.
    """

    def __init__(self, records: Iterable[T] = (), cache_folder: Path | None = None) -> None:
        file = _ScratchFile()
        digest = xxhash.xxh3_128()
        offsets = array("q", [0])
        for record in records:
            pickled = pickle.dumps(record)
            digest.update(pickled)
            offsets.append(offsets[-1] + file.append(pickled))
        file.flush()
        self._attach(file, np.asarray(offsets), digest.hexdigest(), cache_folder)

    @classmethod
    def in_file(cls, file: RecordFile, offsets: np.ndarray, digest: str, cache_folder: Path) -> "DiskList[T]":
        """Return a list of records that are in a file already. `offsets` has the start of each, and then their end."""
        records = cls.__new__(cls)
        records._attach(file, offsets, digest, cache_folder)
        return records

    def _attach(self, file: RecordFile, offsets: np.ndarray, digest: str, cache_folder: Path | None) -> None:
        self._file = file
        self._starts = offsets[:-1]
        self._ends = offsets[1:]
        self.digest = digest
        self.cache_folder = cache_folder

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.select(np.arange(len(self))[index])
        return pickle.loads(self._read(index))

    def select(self, indices: Sequence[int] | np.ndarray) -> "DiskList[T]":
        """Return a list of the records at these indices. It shares this list's file."""
        chosen = np.ascontiguousarray(indices, dtype=np.int64)
        if np.array_equal(chosen, np.arange(len(self))):  # usual, and then the cached passes over this list serve both
            return self
        selection = copy(self)
        selection._starts = self._starts[chosen]
        selection._ends = self._ends[chosen]
        selection.digest = xxhash.xxh3_128(self.digest.encode() + chosen.tobytes()).hexdigest()
        return selection

    def map(self, function: Callable[[T], U]) -> "DiskList[U]":
        """Return a list of the function's result for each record."""
        return DiskList(map(function, self), self.cache_folder)

    def map_chunks(self, function: Callable[[list[T]], list[U]], workers: int) -> Iterator[U]:
        """Apply a function to chunks of records in several threads, and yield its results in order."""

        def process(chunk: list[bytes]) -> list[U]:
            return function([pickle.loads(record) for record in chunk])

        workers = max(1, workers)
        with ThreadPoolExecutor(workers) as threads:
            running: deque[Future[list[U]]] = deque()
            for chunk in self._chunks():
                running.append(threads.submit(process, chunk))
                if len(running) > workers:
                    yield from running.popleft().result()
            for future in running:
                yield from future.result()

    def pickled_records(self) -> Iterator[bytes]:
        """Yield each record as it is stored."""
        return map(self._read, range(len(self)))

    def _read(self, index: int) -> bytes:
        start = self._starts[index]
        return self._file.read(start, self._ends[index] - start)

    def _chunks(self) -> Iterator[list[bytes]]:
        """Yield the pickled records in chunks of a bounded count and size."""
        chunk: list[bytes] = []
        size = 0
        for record in self.pickled_records():
            chunk.append(record)
            size += len(record)
            if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_BYTES:
                yield chunk
                chunk = []
                size = 0
        if chunk:
            yield chunk


class _ScratchFile:
    """A temporary file that reports a full disk as a `UserError`."""

    def __init__(self) -> None:
        self.stream = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the lists that read it)
        weakref.finalize(self, self.stream.raw.close)  # without a flush, which on a full disk would fail once more

    def append(self, data: bytes) -> int:
        """Write at the end of the file, and return the number of bytes written."""
        try:
            return self.stream.write(data)
        except OSError as error:
            raise _disk_full_error(error) from error

    def flush(self) -> None:
        try:
            self.stream.flush()
        except OSError as error:
            raise _disk_full_error(error) from error

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self.stream.fileno(), size, start)


def _disk_full_error(error: OSError) -> UserError:
    return UserError(
        f"cannot keep the rows in the temporary folder {tempfile.gettempdir()}: {error.strerror}. "
        "Make room there, or set TMPDIR to another folder."
    )
