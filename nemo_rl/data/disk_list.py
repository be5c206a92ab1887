"""Rows on disk, so that memory does not grow with a data set's text."""

import hashlib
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
from typing import Any, Generic, TypeVar

import numpy as np

from nemo_rl.config.data import DataConfig
from nemo_rl.errors import UserError
from nemo_rl.remote import cache_folder

T = TypeVar("T")
U = TypeVar("U")

_CHUNK_ROWS = 512
_CHUNK_BYTES = 2 << 20


class DiskList(Sequence[T], Generic[T]):
    """A read-only list whose records are pickled into a temporary file. Only their offsets are in memory."""

    def __init__(self, records: Iterable[T] = ()) -> None:
        self._file = _ScratchFile()
        ends = array("q", [0])
        for record in records:
            size = self._file.append(pickle.dumps(record))
            ends.append(ends[-1] + size)
        self._file.flush()
        self._starts = np.asarray(ends)[:-1]
        self._sizes = np.diff(ends)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.select(np.arange(len(self))[index])
        return pickle.loads(self._read(index))

    def select(self, indices: Sequence[int] | np.ndarray) -> "DiskList[T]":
        """Return a list of the records at these indices. It shares this list's file."""
        chosen = np.asarray(indices, dtype=np.int64)
        selection = copy(self)
        selection._starts = self._starts[chosen]
        selection._sizes = self._sizes[chosen]
        return selection

    def map_chunks(self, function: Callable[[list[T]], list[U]], settings: str, config: DataConfig) -> Iterator[U]:
        """Apply a function to chunks of records in several threads, and yield its results in order.

        The results are cached on disk. `settings` must describe all else that the function depends on. A chunk's
        cache key is its content, so an edited file never gets stale tokens.
        """
        folder = Path(config.cache_dir).expanduser() if config.cache_dir else cache_folder("tokens")

        def process(chunk: list[bytes]) -> list[U]:
            cache_key = hashlib.blake2b(b"".join([settings.encode(), *chunk]), digest_size=20).hexdigest()
            return _cached(folder / cache_key, lambda: function([pickle.loads(record) for record in chunk]))

        workers = max(1, config.num_workers)
        with ThreadPoolExecutor(workers) as threads:
            running: deque[Future[list[U]]] = deque()
            for chunk in self._chunks():
                running.append(threads.submit(process, chunk))
                if len(running) > workers:
                    yield from running.popleft().result()
            for future in running:
                yield from future.result()

    def _read(self, index: int) -> bytes:
        return os.pread(self._file.stream.fileno(), self._sizes[index], self._starts[index])

    def _chunks(self) -> Iterator[list[bytes]]:
        """Yield the pickled records in chunks of a bounded count and size."""
        chunk: list[bytes] = []
        size = 0
        for index in range(len(self)):
            record = self._read(index)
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


def _disk_full_error(error: OSError) -> UserError:
    return UserError(
        f"cannot keep the rows in the temporary folder {tempfile.gettempdir()}: {error.strerror}. "
        "Make room there, or set TMPDIR to another folder."
    )


def _cached(file: Path, compute: Callable[[], U]) -> U:
    """Return the result that `file` holds, or compute it and write it there atomically."""
    try:
        return pickle.loads(file.read_bytes())
    except (OSError, EOFError, pickle.UnpicklingError):  # not there, or cut off by a crash
        result = compute()
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
            pickle.dump(result, partial)
        Path(partial.name).replace(file)
    except OSError as error:
        raise UserError(f"data.cache_dir: cannot write to {file.parent}: {error.strerror}") from error
    return result
