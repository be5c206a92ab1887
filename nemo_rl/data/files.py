"""Rows of a JSONL, JSON or Parquet file, exactly as written.

JSON does not go through Arrow, which would give all rows one schema by adding nulls and changing types.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError

MAX_LINE_BYTES = 256 * 2**20
MAX_DEPTH = 100  # rows are pickled and logged later, which both recurse
TOO_DEEP = f"values are nested more than {MAX_DEPTH} levels deep"


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    location: str  # such as "train.jsonl, line 3"


def read_file(path: Path) -> Iterator[Row]:
    """Yield at least one row, or raise a `UserError` that says where the file is wrong."""
    if not path.exists():
        raise UserError(f"{path}: no such file")
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise UserError(f"{path}: unknown kind of file; its name must end in one of {', '.join(READERS)}")
    row = None
    try:
        for row in reader(path):
            yield row
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror or error}") from error
    if row is None:
        raise UserError(f"{path}: the file is empty: it has no rows")


def _read_jsonl(path: Path) -> Iterator[Row]:
    number = 0
    with path.open("rb") as file:
        while chunk := file.readline(MAX_LINE_BYTES + 1):
            if len(chunk) > MAX_LINE_BYTES:
                raise UserError(f"{path}, line {number + 1}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
            for line in chunk.splitlines():  # as bytes: text would also break at U+2028
                number += 1
                if (text := _decode(line, path, number)).strip():
                    yield _row(_parse(text, path, number), f"{path}, line {number}")


def _read_json(path: Path) -> Iterator[Row]:
    text = _decode(path.read_bytes(), path, 1)
    if text.lstrip().startswith("["):
        for number, value in enumerate(_parse(text, path, 1), 1):
            yield _row(value, f"{path}, row {number}")
    else:  # `datasets` and pandas save JSON lines under this extension too
        del text
        yield from _read_jsonl(path)


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (values for batch in file.iter_batches(1024) for values in batch.to_pylist())
            for number, values in enumerate(rows, 1):
                yield Row(values, f"{path}, row {number}")
    except (pyarrow.ArrowException, ValueError) as error:
        raise UserError(f"{path}: not a readable Parquet file: {error}") from error


READERS = {".jsonl": _read_jsonl, ".ndjson": _read_jsonl, ".json": _read_json, ".parquet": _read_parquet}


def _decode(data: bytes, path: Path, first_line: int) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + error.object.count(b"\n", 0, error.start)
        raise UserError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}: column {error.colno}). "
            "A file holds one object on each line, or, as .json, one list of objects."
        ) from error
    except RecursionError as error:
        raise UserError(f"{path}, line {first_line}: {TOO_DEEP}") from error
    except ValueError as error:  # Python's own limit on the digits of an integer
        raise UserError(f"{path}, line {first_line}: {error}") from error


def _row(value: Any, location: str) -> Row:
    if not isinstance(value, dict):
        raise UserError(f'{location}: a row must be an object such as {{"question": "..."}}, not {value!r:.60}')
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return Row(value, location)
    raise UserError(f"{location}: {TOO_DEEP}")
