"""Rows of a CSV or TSV file, as spreadsheets, programs and people save them. Cells stay text."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from nemo_rl.data.readers import limits
from nemo_rl.data.readers.body import body_rows
from nemo_rl.data.readers.header import SAMPLE_RECORDS, Record, column_names, find_header, usual_width
from nemo_rl.data.readers.text import TextFile, open_text
from nemo_rl.errors import UserError

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?[\s,;]*')  # Excel's way to state it, on the first line
_THOUSANDS = re.compile(r"\d,\d{3}(?!\d)")
_SAMPLE_BYTES = 2**20


@dataclass(frozen=True)
class _Layout:
    """How to cut a file into cells, from its header on."""

    separator: str
    header_line: int
    width: int
    skips_spaces: bool  # after a separator
    has_quoting: bool = True


def read_csv(path: Path, name: str, usual_separator: str) -> Iterator[tuple[dict[str, str], str]]:
    """Yield each row below the header. `usual_separator` is the one that the file's extension stands for."""
    # The module's own limit is 128 KiB, and is one setting for the whole process.
    csv.field_size_limit(max(limits.MAX_ROW_BYTES + 1, csv.field_size_limit()))
    with open_text(path, name) as file:
        layout = _find_layout(file, usual_separator)
        if layout is None:
            return
        layout = replace(layout, has_quoting=_has_quoting(file, layout))
        records = ((cells, file.location(line)) for cells, line in _records(file, layout))
        header = column_names(*next(records))
        yield from body_rows(header, _as_wide_as(header, records, layout.separator))


def _as_wide_as(
    header: list[str], records: Iterator[tuple[list[str], str]], separator: str
) -> Iterator[tuple[list[str], str]]:
    """Yield the records, and refuse one that lacks a column or has text beyond the last."""
    for cells, location in records:
        has_extra_text = any(cell.strip() for cell in cells[len(header) :])
        lacks_named_column = any(header[len(cells) :])
        if has_extra_text or lacks_named_column:
            raise UserError(
                f"{location}: {len(cells)} cells, and the header has {len(header)}: {header}. "
                f"A cell with {separator!r} or a line break in it must be in double quotes."
            )
        yield cells, location


def _records(file: TextFile, layout: _Layout) -> Iterator[tuple[list[str], int]]:
    """Yield the cells of the header and of each row that is not empty, with the line on which it starts."""
    file.go_to_line(layout.header_line)
    first_line = file.line
    bytes_before = file.bytes_read

    def lines() -> Iterator[str]:
        while line := file.read_line():
            limits.check_size(file.bytes_read - bytes_before, file.location(first_line))
            yield line

    reader = csv.reader(
        lines(),
        delimiter=layout.separator,
        skipinitialspace=layout.skips_spaces,
        quoting=csv.QUOTE_MINIMAL if layout.has_quoting else csv.QUOTE_NONE,
        strict=True,
    )
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield cells, first_line
            first_line = file.line
            bytes_before = file.bytes_read
    except csv.Error as error:
        raise _QuotingError(
            f"{file.location(first_line)}: not valid CSV ({error}). Put a cell that starts with a double quote "
            'inside double quotes, and write its own twice, as in """Hamlet"" is by whom?".'
        ) from error


class _QuotingError(UserError):
    """A quoted cell does not end where a cell ends."""


def _find_layout(file: TextFile, usual_separator: str) -> _Layout | None:
    """Find the separator and the header from the first lines. An empty file has none."""
    lines: list[str] = []
    while file.bytes_read < _SAMPLE_BYTES and (line := file.read_line()):
        limits.check_size(len(line), file.location(len(lines) + 1))
        lines.append(line)
    separators = _SEPARATORS
    if lines and (stated := _SEPARATOR_LINE.fullmatch(lines[0])):
        separators = stated[1]
        usual_separator = stated[1]
        lines[0] = "\n"
    samples = {separator: _sample(lines, separator) for separator in separators}
    if not all(samples.values()):  # it has nothing but separators
        return None
    separator = _choose_separator(samples, usual_separator, file.name)
    header = find_header(samples[separator], f"{file.name}, line")
    # Spaces after a separator are layout if the header has them, and else text, such as indented code.
    skips_spaces = f"{separator} " in lines[header.line - 1]
    return _Layout(separator, header.line, len(header.cells), skips_spaces)


def _sample(lines: list[str], separator: str) -> list[Record]:
    """Return the first records that are not empty, as this separator would cut them."""
    records: list[Record] = []
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    follows_blank = False
    try:
        for cells in reader:
            record = Record.sample(cells, line, follows_blank)
            if record.filled:
                records.append(record)
            if len(records) == SAMPLE_RECORDS:
                break
            follows_blank = not record.filled
            line = reader.line_num + 1
    except csv.Error:  # a cell is past the limit on a row, which reading the rows reports
        pass
    return records


def _choose_separator(samples: dict[str, list[Record]], usual_separator: str, name: str) -> str:
    """Return the separator that makes the best table of the first lines, or refuse if two are equally good."""
    scores = {separator: _score(records) for separator, records in samples.items()}
    best = max(scores.values())
    winners = [separator for separator, score in scores.items() if score == best]
    if best.even_records == 0:  # a single column
        return usual_separator
    if usual_separator == "\t" and usual_separator in winners:
        return usual_separator
    if len(winners) > 1:
        raise UserError(
            f"{name}: it is not clear whether {winners[0]!r} or {winners[1]!r} separates the columns. "
            f"Say which in a new first line, such as sep={winners[0]}"
        )
    return winners[0]


@dataclass(frozen=True, order=True)
class _Score:
    """The evidence for a separator, strongest first."""

    usual_names: int  # in what would be the header
    starts_with_name: bool  # the first line is, or has, a usual name of a column
    is_even: bool  # every record has the same number of cells, and more than one
    even_records: int  # how many have the most common number of cells


def _score(records: list[Record]) -> _Score:
    """Weigh the evidence that the separator which cut these records is the file's."""
    first = records[0]
    width = usual_width(records)
    even = [record for record in records if len(record.cells) == width > 1]
    below_title = [record for record in records if even and record.line >= even[0].line]
    if len(first.cells) == 1 and len(even) * 2 <= len(below_title):
        even = []  # punctuation in some of the lines
    # Below the first line, one usual name may be a word in a cell that this separator happens to cut out.
    headers = [record for record in even[:2] if record.usual_names > 1]
    usual_names = max(record.usual_names for record in [first, *headers])
    above = [record for record in records if even and record.line < even[0].line]
    if usual_names < 2 and any(record.is_one_usual_name for record in above):
        even = []  # that line names the only column
    return _Score(
        usual_names=usual_names,
        starts_with_name=first.usual_names > 0,
        is_even=len(even) == len(records),
        even_records=len(even),
    )


def _has_quoting(file: TextFile, layout: _Layout) -> bool:
    """Whether double quotes enclose cells, as in CSV, or are text like any other, as in many TSV files.

    Either can be true only if every line is a whole row. If the quotes would then join rows, the file is refused.
    """
    if not _has_quotes_in_whole_rows(file, layout):
        return True
    joining_line = None
    try:
        for cells, line in _records(file, layout):
            if joining_line is None and layout.width > 1 and _joins_rows(cells, layout.separator):
                joining_line = line
    except _QuotingError:
        if layout.separator != "\t":  # CSV has a standard, and it has quoting
            raise
        return False
    if joining_line is not None:
        raise UserError(
            f"{file.location(joining_line)}: a double quote opens a cell that ends on a later line, but each of those "
            "lines is also a whole row. If the quote is text, put its cell inside double quotes and write the quote "
            "twice. If the cell does span lines, put the header's names in double quotes to say so."
        )
    return True


def _has_quotes_in_whole_rows(file: TextFile, layout: _Layout) -> bool:
    """Whether some cell starts with a quote, and yet the file makes sense with its quotes taken as text."""
    has_quotes = False
    for cells, line in _records(file, replace(layout, has_quoting=False)):
        if len(cells) != layout.width:
            return False
        for cell in cells:
            if not cell.startswith('"'):
                continue
            has_quotes = True
            # Only a writer that quotes cells puts quotes around a column's name, or doubles those inside a cell.
            if cell.endswith('"') and (line == layout.header_line or '""' in cell[1:-1]):
                return False
    return has_quotes


def _joins_rows(cells: list[str], separator: str) -> bool:
    """Whether a record spans lines that look like rows, and not like prose, a number such as 1,000 or indented code."""
    spanning = [cell for cell in cells if "\n" in cell]
    if not spanning:
        return False
    if separator == "," and any(_THOUSANDS.search(cell) for cell in spanning):
        return False
    return not any(f"{separator} " in cell or f"\n{separator}" in cell for cell in spanning)
