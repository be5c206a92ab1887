"""Finding the header among the first rows of a CSV file or a worksheet, which may have a title above it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nemo_rl.errors import UserError

SAMPLE_RECORDS = 50
_MAX_TITLE_RECORDS = 20
_SAMPLE_CELL_CHARACTERS = 200
_MAX_NAME_CHARACTERS = 64

# A row with one of these in it is very likely the header.
_USUAL_NAMES = {
    *("prompt", "question", "problem", "query", "instruction", "input", "messages", "conversations", "text"),
    *("answer", "response", "completion", "output", "solution", "target", "chosen", "rejected", "label"),
}
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")


@dataclass(frozen=True)
class Record:
    """One of a table's first rows that is not empty, with as much of each cell as it takes to tell a header."""

    cells: list[str]
    line: int
    follows_blank: bool

    @classmethod
    def sample(cls, cells: Sequence[str], line: int, follows_blank: bool) -> "Record":
        return cls([cell.strip()[:_SAMPLE_CELL_CHARACTERS] for cell in cells], line, follows_blank)

    @property
    def filled(self) -> int:
        """The number of cells that are not empty."""
        return len([cell for cell in self.cells if cell])

    @property
    def usual_names(self) -> int:
        """The number of cells that are a usual name of a column, such as "question"."""
        return len(_USUAL_NAMES.intersection(cell.lower() for cell in self.cells))

    @property
    def is_one_usual_name(self) -> bool:
        return len(self.cells) == 1 and self.usual_names == 1


def usual_width(records: Sequence[Record]) -> int:
    """Return the most common number of cells among the records that have several, or else 1."""
    widths = Counter(len(record.cells) for record in records if len(record.cells) > 1)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def find_header(records: Sequence[Record], place: str) -> Record:
    """Return the record that names the columns, or refuse a table in which that is not clear.

    `place` is what precedes a line's number in a message, such as "a.csv, line".
    """
    first = records[0]
    top = records[:_MAX_TITLE_RECORDS]
    spanning = _first_to_span(top, records)
    named = next((record for record in top if record.usual_names), None)
    if spanning.usual_names:
        # A cell such as "text" below the header "prompt" does not make a title of it.
        if named and named.is_one_usual_name and spanning.usual_names == 1:
            return named
        _check_single_header(spanning, records, place)
        return spanning
    if named and named.line < spanning.line:
        return named
    if named and _is_named_header(named, above=top[: top.index(named)]):
        return named
    if spanning is not first and not _is_below_title(spanning, records):
        raise UserError(
            f"{place} {first.line}: it is not clear whether {', '.join(filter(None, first.cells))!r} is the header, or "
            f"a title above the header {spanning.cells}. Delete a title, or put an empty row below it. If it is the "
            "header, name every column, and put cells that hold the separator in double quotes."
        )
    if _looks_like_a_row(spanning, records):
        raise UserError(
            f"{place} {spanning.line}: the table seems to have no header, because it starts with {spanning.cells}. "
            "Add a first row that names the columns, such as question and answer."
        )
    return spanning


def column_names(cells: Sequence[str], location: str) -> list[str]:
    """Return the names in a header. A column without a name has an empty one."""
    names = [cell.strip() for cell in cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f"{location}: the header has two columns named {name!r}")
    return names


def _check_single_header(header: Record, records: Sequence[Record], place: str) -> None:
    """Refuse a header with other usual names right below it, as when "Input,Output" is above "question,answer"."""
    below = next((record for record in records if record.line > header.line), None)
    if below and below.usual_names == below.filled > 1 and below.cells != header.cells:
        raise UserError(
            f"{place} {header.line}: it is not clear whether {header.cells} or {below.cells} is the header. Delete "
            "one of them, or move the second further down if it is a row."
        )


def _first_to_span(top: Sequence[Record], records: Sequence[Record]) -> Record:
    """Return the first record that is as wide as the table, and fills more than the one cell of a title."""
    if _is_index_header(records):
        return records[0]
    width = usual_width(records)
    wide = (record for record in top if len(record.cells) >= width and record.filled > 1)
    spanning = next(wide, records[0])
    # One line with a separator, somewhere down a single column, is a fault of that line.
    below = [record for record in records if record.line > spanning.line]
    if len([record for record in below if len(record.cells) > 1]) * 2 < len(below):
        return records[0]
    return spanning


def _is_index_header(records: Sequence[Record]) -> bool:
    """Whether the table starts as pandas writes one column: with an index of numbers that has no name."""
    header, *rows = records
    if len(header.cells) != 2 or header.cells[0]:
        return False
    return all(row.cells[0].isdigit() for row in rows)


def _is_named_header(named: Record, above: Sequence[Record]) -> bool:
    """Whether a record with a usual name is the header, and not a row that has a word such as "text" in a cell."""
    if not _looks_like_names(named):
        return False
    if all(record.filled < named.filled for record in above):
        return True
    if named.is_one_usual_name:  # a title has several words, and a column's name seldom does
        return all(" " in record.cells[0] for record in above) or (len(above) == 1 and named.follows_blank)
    return len(above) == 1 and (named.follows_blank or named.usual_names > 1)


def _is_below_title(header: Record, records: Sequence[Record]) -> bool:
    """Whether what is above this record is set apart as a title, by an empty row or by a spreadsheet's empty cells."""
    if not _looks_like_names(header):
        return False
    above = [record for record in records if record.line < header.line]
    if all(len(record.cells) >= len(header.cells) for record in above):
        return True
    is_double_spaced = len(records) > 2 and all(record.follows_blank for record in records[1:])
    return header.follows_blank and not is_double_spaced


def _looks_like_names(record: Record) -> bool:
    """Whether each cell could be a column's name: it is short, and not a number."""
    return all(len(cell) <= _MAX_NAME_CHARACTERS and not _NUMBER.fullmatch(cell) for cell in record.cells)


def _looks_like_a_row(header: Record, records: Sequence[Record]) -> bool:
    """Whether the would-be header has a sentence, and a cell like those below it, such as the answer B or a number."""
    if not any(len(cell.split()) > 3 or len(cell.encode()) > 24 for cell in header.cells):
        return False
    rows = [record.cells for record in records if record.line > header.line and record.cells != header.cells]
    for index, cell in enumerate(header.cells):
        column = [row[index] for row in rows if index < len(row)]
        if not cell or not column:
            continue
        if cell in column or all(_NUMBER.fullmatch(value) for value in [cell, *column]):
            return True
    return False
