"""Rows of a data file, exactly as written, and one at a time. `readers` has the code for each kind of file."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from nemo_rl.data.readers.arrow_rows import read_arrow, read_parquet
from nemo_rl.data.readers.csv_rows import read_csv
from nemo_rl.data.readers.json_rows import read_json
from nemo_rl.data.readers.xlsx_rows import read_xlsx
from nemo_rl.errors import UserError

_Reader = Callable[[Path, str], Iterator[tuple[dict[str, Any], str]]]

_TEXT_READERS: dict[str, _Reader] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": partial(read_csv, usual_separator=","),
    ".tsv": partial(read_csv, usual_separator="\t"),
}
_READERS: dict[str, _Reader] = {**_TEXT_READERS, ".parquet": read_parquet, ".arrow": read_arrow, ".xlsx": read_xlsx}
EXTENSIONS = tuple(_READERS)
_ENDINGS = (*EXTENSIONS, *(f"{extension}.gz" for extension in _TEXT_READERS))


@dataclass(frozen=True)
class RawRow:
    """The columns of one row as its file has them, and where to find it."""

    values: dict[str, Any]
    location: str  # such as "train.jsonl, line 3"
    written: dict[str, Any] | None = field(default=None, repr=False)  # before markers replaced its images and videos

    @cached_property
    def folded_names(self) -> set[str]:
        """The names of the columns, stripped and in lower case."""
        return {name.strip().lower() for name in self.values}


def extension_of(name: str) -> str:
    """Return a data file's extension, such as `.csv` or `.jsonl.gz`, or nothing for a file of another kind."""
    return next((ending for ending in _ENDINGS if name.lower().endswith(ending)), "")


def read_file(path: Path, name: str | None = None, sheet: str | None = None) -> Iterator[RawRow]:
    """Yield at least one row, or raise a `UserError` that says where the file is wrong.

    `name` is what messages call the file, and `sheet` chooses among the sheets of a workbook.
    """
    name = name or str(path)
    if not path.exists():
        raise UserError(f"{name}: no such file")
    extension = extension_of(path.name)
    if not extension:
        raise UserError(f"{name}: unknown kind of file; its name must end in one of {', '.join(EXTENSIONS)}")
    reader = _READERS[extension.removesuffix(".gz")] if sheet is None else partial(read_xlsx, sheet=sheet)
    is_empty = True
    try:
        for values, location in reader(path, name):
            is_empty = False
            yield RawRow(values, location)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{name}: cannot be read: {getattr(error, 'strerror', None) or error}") from error
    if is_empty:
        raise UserError(f"{name}: the file is empty: it has no rows")
