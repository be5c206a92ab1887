"""The rows below a table's header, without the units, totals and repeated headers that spreadsheets often have."""

import logging
import re
from collections.abc import Iterable, Iterator

log = logging.getLogger("nemo_rl")

_UNIT = re.compile(r"-|\([^\d()]{1,20}\)|\[[^\d\[\]'\"]{1,20}\]")  # such as (kg) or [s], or a dash for none
_TOTAL = re.compile(r"(?:grand )?totals?:?|sum:?", re.IGNORECASE)
_FIGURE = re.compile(r"[-+$€£]{0,2}\d[\d.,' ]{0,30}[%€]?")


def body_rows(header: list[str], records: Iterable[tuple[list[str], str]]) -> Iterator[tuple[dict[str, str], str]]:
    """Yield each record's cells by their columns' names, with its location.

    Empty rows and a repeated header are passed over. So are units in the first row and totals in the last, which
    get a notice.
    """
    rows = _named_cells(header, records)
    possible_totals = None  # held back until it is clear whether a row follows
    for index, (values, location) in enumerate(rows):
        if possible_totals:
            yield possible_totals
            possible_totals = None
        if index == 0 and _are_units(values):
            log.warning("%s: This row is left out, because it holds the units of the columns.", location)
        elif index >= 2 and _are_totals(values):
            possible_totals = (values, location)
        else:
            yield values, location
    if possible_totals:
        log.warning("%s: This row is left out, because it holds the totals of the columns.", possible_totals[1])


def _named_cells(header: list[str], records: Iterable[tuple[list[str], str]]) -> Iterator[tuple[dict[str, str], str]]:
    """Yield each record as a dict of its named columns, and warn once if a column without a name has text."""
    first_named = next((index for index, name in enumerate(header) if name), 0)
    # Those before the first name are an index, as pandas writes it.
    unnamed = [index for index, name in enumerate(header) if not name and index > first_named]
    for cells, location in records:
        if [cell.strip().lstrip("\ufeff") for cell in cells] == header:  # files that were joined repeat it
            continue
        for index in unnamed:
            if index < len(cells) and cells[index].strip():
                log.warning("%s: Column %d has text, and is not read because it has no name.", location, index + 1)
                unnamed = []  # once is enough
                break
        values = {column: cell for column, cell in zip(header, cells, strict=False) if column}
        if any(cell.strip() for cell in values.values()):
            yield values, location


def _are_units(values: dict[str, str]) -> bool:
    """Whether every filled cell of a row is a unit, such as (kg)."""
    return len(values) > 1 and all(_UNIT.fullmatch(cell) for cell in _filled(values))


def _are_totals(values: dict[str, str]) -> bool:
    """Whether a row is a word such as "Total" followed only by figures."""
    label, *figures = _filled(values)
    return bool(_TOTAL.fullmatch(label) and figures) and all(_FIGURE.fullmatch(cell) for cell in figures)


def _filled(values: dict[str, str]) -> list[str]:
    return [text for cell in values.values() if (text := cell.strip())]
