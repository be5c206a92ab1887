"""Rows of a CSV file, as spreadsheets and people save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from nemo_rl.errors import UserError

_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 1000
_SAMPLE_RECORDS = 50


def read_csv(lines: Iterator[str], name: str, limit: int) -> Iterator[tuple[dict[str, str], int]]:
    """Each row below the header, with the line on which it starts. Cells stay text."""
    csv.field_size_limit(max(limit, csv.field_size_limit()))
    sample = list(islice(lines, _SAMPLE_LINES))
    if stated := sample and re.fullmatch(r"sep=(.)\s*", sample[0], re.DOTALL):  # Excel's hint
        sample[0] = "\n"
    separator = stated[1] if stated else max(_SEPARATORS, key=lambda separator: _fit(sample, separator)[0])
    width = _fit(sample, separator)[1]
    header: list[str] = []
    # Spaces after a separator are layout if the header has them, and else text, such as indented code.
    top = next(
        (line for line in sample if line.count(separator) >= max(1, width - 1) and line.strip(f"{separator} \r\n")), ""
    )
    for cells, line in _records(chain(sample, lines), separator, f"{separator} " in top, name):
        names = [cell.strip() for cell in cells]
        if not header:
            if len(cells) >= width and sum(map(bool, names)) >= min(width, 2):  # else a title above the header
                header = names
                if repeated := [column for column, count in Counter(names).items() if column and count > 1]:
                    raise UserError(f"{name}, line {line}: the header has two columns named {repeated[0]!r}")
        elif any(names[len(header) :]) or any(header[len(cells) :]):
            raise UserError(
                f"{name}, line {line}: {len(cells)} cells, and the header has {len(header)}: {header}. "
                f"A cell with {separator!r} or a line break in it must be in double quotes."
            )
        elif names != header:  # files that were joined repeat it
            yield {column: cell for column, cell in zip(header, cells, strict=False) if column}, line


def _records(lines: Iterator[str], separator: str, spaced: bool, name: str) -> Iterator[tuple[list[str], int]]:
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield [cell.replace("\r\n", "\n") for cell in cells], line
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}, line {line}: not valid CSV ({error}); check its double quotes") from error


def _fit(sample: list[str], separator: str) -> tuple[int, int]:
    """How many of the first records this separator cuts into equally many cells, and into how many."""
    records = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    filled = list(islice((cells for cells in records if any(cell.strip() for cell in cells)), _SAMPLE_RECORDS))
    widths = Counter(len(cells) for cells in filled if len(cells) > 1)
    width = max(widths, key=widths.__getitem__, default=1)
    # A header's names are short words. Without one, the separator is only punctuation in a single column.
    header = next((cells for cells in filled if len(cells) >= width and sum(map(bool, cells)) > 1), [])
    is_table = header and all(re.fullmatch(r"[^\n,;.?!|]{0,64}|\S+", cell.strip()) for cell in header)
    return (widths[width], width) if is_table else (0, 1)
