"""Rows of a JSONL, JSON, CSV or Parquet file, exactly as written, and one at a time.

JSON does not go through Arrow, which would give all rows one schema by adding nulls and changing types.
"""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

from nemo_rl.data.spreadsheet import read_csv
from nemo_rl.errors import UserError

MAX_LINE_BYTES = 256 * 2**20
MAX_DEPTH = 100  # rows are pickled and logged later, which both recurse
TOO_DEEP = f"values are nested more than {MAX_DEPTH} levels deep"
EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_BLOCK = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte-order mark each


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    location: str  # such as "train.jsonl, line 3"

    @cached_property
    def folded_names(self) -> set[str]:
        return {name.strip().lower() for name in self.values}


def extension_of(name: str) -> str:
    """Such as `.csv` or `.jsonl.gz`. Empty for a file that is not data."""
    endings = [*EXTENSIONS, *(f"{extension}.gz" for extension in EXTENSIONS[:-1])]
    return next((ending for ending in endings if name.lower().endswith(ending)), "")


def read_file(path: Path, name: str | None = None) -> Iterator[Row]:
    """Yield at least one row, or raise a `UserError` that says where the file, called `name`, is wrong."""
    name = name or str(path)
    if not path.exists():
        raise UserError(f"{name}: no such file")
    if not (extension := extension_of(path.name)):
        raise UserError(f"{name}: unknown kind of file; its name must end in one of {', '.join(EXTENSIONS)}")
    row = None
    try:
        for row in _read_parquet(path, name) if extension == ".parquet" else _read_text(path, name, extension):
            yield row
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{name}: cannot be read: {getattr(error, 'strerror', None) or error}") from error
    if row is None:
        raise UserError(f"{name}: the file is empty: it has no rows")


def checked_row(value: Any, location: str) -> Row:
    if not isinstance(value, dict):
        raise UserError(f'{location}: a row must be an object such as {{"question": "..."}}, not {value!r:.60}')
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return Row(value, location)
    raise UserError(f"{location}: {TOO_DEEP}")


def _read_text(path: Path, name: str, extension: str) -> Iterator[Row]:
    opener: Any = gzip.open if extension.endswith(".gz") else open
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        if "json" in extension:
            yield from _JsonStream(file, name).rows()
        else:
            for values, line in read_csv(_lines(file, name), name, MAX_LINE_BYTES):
                yield Row(values, f"{name}, line {line}")


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), ""), 1):
        _check_text(line, name, number)
        yield line


def _check_text(text: str, name: str, first_line: int) -> None:
    if len(text) > MAX_LINE_BYTES:
        raise UserError(f"{name}, line {first_line}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
    if not text.isascii() and (byte := _UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, byte.start())
        raise UserError(f"{name}, line {line}: not UTF-8 text; save the file as UTF-8")


class _JsonStream:
    """Objects one after another, or one list of them, however they are broken into lines."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

    def rows(self) -> Iterator[Row]:
        if self._peek() != "[":
            while self._peek():
                location = f"{self._name}, line {self._line}"
                yield checked_row(self._value(), location)
            return
        number = 0
        self._move(self._at + 1)
        while self._peek() != "]":
            number += 1
            yield checked_row(self._value(), f"{self._name}, row {number}")
            if self._peek() not in (",", "]"):
                raise self._invalid("a comma or the list's end is missing")
            self._move(self._at + (self._peek() == ","))
        self._move(self._at + 1)
        if self._peek():
            raise self._invalid("there is more after the list")

    def _peek(self) -> str:
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated string") or error.pos > len(self._text) - 16
                if not (may_be_cut and self._read_more()):
                    lines = self._text.count("\n", self._at, error.pos)
                    seen = f", seen on line {self._line + lines}" if lines else ""
                    raise self._invalid(error.msg.removesuffix(" at") + seen) from error
            except RecursionError as error:
                raise UserError(f"{self._name}, line {self._line}: {TOO_DEEP}") from error
            except ValueError as error:  # Python's own limit on the digits of an integer
                raise UserError(f"{self._name}, line {self._line}: {error}") from error
            else:
                self._move(end)
                return value

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """At least double what is left, so that a long row is not parsed many times."""
        rest = self._text[self._at :]
        more = self._file.read(min(max(_BLOCK, len(rest)), MAX_LINE_BYTES + 1 - len(rest)))
        if more:
            self._text, self._at = rest + more, 0
            _check_text(self._text, self._name, self._line)
        return bool(more)

    def _invalid(self, reason: str) -> UserError:
        return UserError(
            f"{self._name}, line {self._line}: not valid JSON ({reason}). "
            "A file holds one object on each line, or one list of objects."
        )


def _read_parquet(path: Path, name: str) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BLOCK, pre_buffer=False) as file:
            rows = (values for batch in file.iter_batches(1024) for values in batch.to_pylist())
            for number, values in enumerate(rows, 1):
                yield Row(values, f"{name}, row {number}")
    except (pyarrow.ArrowException, ValueError) as error:
        raise UserError(f"{name}: not a readable Parquet file: {error}") from error
