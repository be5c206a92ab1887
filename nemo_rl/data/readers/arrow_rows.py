"""Rows of a Parquet or Arrow file."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nemo_rl.data.readers.limits import check_size
from nemo_rl.errors import UserError

_BATCH_ROWS = 1024
_BATCH_BYTES = 8 * 2**20
_ARROW_FILE_MARK = b"ARROW1"


def read_parquet(path: Path, name: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each row of a Parquet file with its location, without loading the whole file."""
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield from _rows(_parquet_batches(file), name)
    except (pyarrow.ArrowException, ValueError) as error:
        raise UserError(f"{name}: not a readable Parquet file: {error}") from error


def read_arrow(path: Path, name: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Read either of Arrow's formats: the stream that `datasets` writes, or the file that is also called Feather."""
    import pyarrow.ipc

    try:
        with pyarrow.memory_map(str(path)) as file:
            is_stream = file.read(len(_ARROW_FILE_MARK)) != _ARROW_FILE_MARK
            file.seek(0)
            if is_stream:
                batches = pyarrow.ipc.open_stream(file)
            else:
                reader = pyarrow.ipc.open_file(file)
                batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
            yield from _rows(batches, name)
    except (pyarrow.ArrowException, ValueError) as error:
        raise UserError(f"{name}: not a readable Arrow file: {error}") from error


def _parquet_batches(file: Any) -> Iterator[Any]:
    """Decode fewer rows at a time where rows are large."""
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        batch_rows = _rows_at_a_time(group.num_rows, group.total_byte_size)
        yield from file.iter_batches(batch_rows, row_groups=[index])


def _rows(batches: Iterable[Any], name: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the rows of Arrow's record batches as dicts, each with its location."""
    number = 1
    for batch in batches:
        for part in _parts(batch):
            if part.num_rows == 1:
                check_size(part.nbytes, f"{name}, row {number}")
            for values in part.to_pylist():
                yield values, f"{name}, row {number}"
                number += 1


def _parts(batch: Any) -> Iterator[Any]:
    """Halve a batch until each part is small enough to turn into Python objects at once, or is one row."""
    if batch.num_rows <= 1 or (batch.num_rows <= _BATCH_ROWS and batch.nbytes <= _BATCH_BYTES):
        yield batch
        return
    middle = batch.num_rows // 2
    yield from _parts(batch.slice(0, middle))
    yield from _parts(batch.slice(middle))


def _rows_at_a_time(rows: int, size: int) -> int:
    """Return how many rows to decode at once from a row group of this many rows and bytes."""
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // max(1, size)))
