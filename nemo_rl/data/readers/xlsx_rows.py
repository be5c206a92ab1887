"""Rows of an Excel workbook. Cells become text, as in a CSV file saved from it."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from nemo_rl.data.readers.body import body_rows
from nemo_rl.data.readers.header import SAMPLE_RECORDS, Record, column_names, find_header
from nemo_rl.data.readers.limits import check_size
from nemo_rl.errors import UserError

# A workbook is a zip file, and all its text is held in memory while it is read.
MAX_UNPACKED_BYTES = 256 * 2**20
_MAX_SHEET_ROWS = 2**20  # Excel's own limit
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")


def sheet_names(path: Path, name: str) -> list[str]:
    """Return the names of the sheets that are neither hidden nor empty."""
    with _as_user_error(name), closing(_open(path, name, formulas=True)) as workbook:
        visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        return [sheet.title for sheet in visible if _sample(sheet, name)]


def read_xlsx(path: Path, name: str, sheet: str | None = None) -> Iterator[tuple[dict[str, str], str]]:
    """Yield each row below the header of `sheet`, or of the only sheet that has rows."""
    if sheet is None:
        sheets = sheet_names(path, name)
        if len(sheets) > 1:
            raise UserError(
                f"{name}: it is not clear which of the sheets {sheets} to read. Save each as a file of its own, or "
                "give this local file as the data set and a sheet as its split."
            )
        if not sheets:
            return
        sheet = sheets[0]
    # openpyxl gives either formulas or their results, and a formula without a result looks like an empty cell.
    with (
        _as_user_error(name),
        closing(_open(path, name, formulas=False)) as results,
        closing(_open(path, name, formulas=True)) as formulas,
    ):
        place = f"{name}, sheet {sheet!r}, row"
        yield from _read_sheet(results[sheet], formulas[sheet], place, _awaits_calculation(path))


def _read_sheet(
    results: Any, formulas: Any, place: str, awaits_calculation: bool
) -> Iterator[tuple[dict[str, str], str]]:
    """Yield the rows of a sheet, which is open twice: once for its results and once for its formulas."""
    top = find_header(_sample(results, place) or _sample(formulas, place), place)
    width = len(top.cells)
    all_rows = zip(_rows(results, place, width), _rows(formulas, place, width), strict=True)
    rows = islice(all_rows, top.line - 1, None)
    (_, header_cells), _ = next(rows)
    header = column_names([_text(cell) for cell in header_cells], f"{place} {top.line}")

    def records() -> Iterator[tuple[list[str], str]]:
        for (number, cells), (_, formula_cells) in rows:
            location = f"{place} {number}"
            for column, cell, formula_cell in zip(header, cells, formula_cells, strict=True):
                if column:
                    _check_result(cell, formula_cell, awaits_calculation, f"{location}, column {column!r}")
            texts = [_text(cell) for cell in cells]
            check_size(sum(map(len, texts)), location)
            yield texts, location

    return body_rows(header, records())


def _check_result(cell: Any, formula_cell: Any, awaits_calculation: bool, location: str) -> None:
    """Refuse a cell that holds an error, or a formula that no spreadsheet program has calculated."""
    if cell.data_type == "e":
        raise UserError(f"{location}: the cell holds the error {cell.value}")
    if formula_cell.data_type != "f":
        return
    # Programs that write formulas leave the result out, or put 0. A result of empty text has the type "str".
    is_missing = cell.value is None and cell.data_type != "str"
    if is_missing or (awaits_calculation and cell.value == 0):
        raise UserError(
            f"{location}: the cell's formula has no saved result. Open the file in a spreadsheet program and save it, "
            "or store the cell as text."
        )


def _sample(sheet: Any, place: str) -> list[Record]:
    """Return the first rows that are not empty, all as wide as the widest."""
    found: list[tuple[int, list[str]]] = []
    for number, cells in _rows(sheet, place):
        texts = [_text(cell) for cell in cells]
        while texts and not texts[-1].strip():
            texts.pop()
        if texts:
            found.append((number, texts))
        if len(found) == SAMPLE_RECORDS:
            break
    width = max((len(texts) for _, texts in found), default=0)
    records: list[Record] = []
    for number, texts in found:
        follows_blank = bool(records) and number > records[-1].line + 1
        records.append(Record.sample(texts + [""] * (width - len(texts)), number, follows_blank))
    return records


def _rows(sheet: Any, place: str, width: int | None = None) -> Iterator[tuple[int, Any]]:
    """Yield the number and the cells of each row of a sheet."""
    sheet.reset_dimensions()  # some programs state too small a size, and rows would be lost
    for number, cells in enumerate(sheet.iter_rows(max_col=width), 1):
        if number > _MAX_SHEET_ROWS:
            raise UserError(f"{place}: a sheet may have at most {_MAX_SHEET_ROWS} rows")
        yield number, cells


def _text(cell: Any) -> str:
    """Return a cell as text. Numbers keep the 15 digits that Excel has, and dates are written as in ISO 8601."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, str):
        # Excel escapes control characters, such as the carriage return of a pasted line end.
        return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n")
    return str(value)


def _number_text(number: float, number_format: str) -> str:
    """Return a number as the spreadsheet shows it."""
    if number_format.endswith("0%"):  # 25% is stored as 0.25
        return f"{number * 100:.15g}%"
    if isinstance(number, float):
        return f"{number:.15g}"
    if set(number_format) == {"0"}:  # 007 is stored as 7
        return str(number).zfill(len(number_format))
    return str(number)


def _open(path: Path, name: str, formulas: bool) -> Any:
    """Open a workbook for its formulas or for their results, unless it unpacks to more than the limit."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        unpacked = sum(part.file_size for part in archive.infolist())  # zipfile reads no more than is stated
    if unpacked > MAX_UNPACKED_BYTES:
        raise UserError(
            f"{name}: the workbook unpacks to {unpacked >> 20} MiB, and the limit is {MAX_UNPACKED_BYTES >> 20} MiB. "
            "Save it as CSV."
        )
    # Its warnings are about styles and other parts that would be lost if the workbook were saved again.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.")
    return openpyxl.load_workbook(path, read_only=True, data_only=not formulas, keep_links=False)


def _awaits_calculation(path: Path) -> bool:
    """Whether the workbook asks to be calculated when it is opened. openpyxl reports this as true if it is unstated."""
    with zipfile.ZipFile(path) as archive:
        return "xl/workbook.xml" in archive.namelist() and b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")


@contextmanager
def _as_user_error(name: str) -> Iterator[None]:
    """Turn any failure to read the workbook within the block into a `UserError` that names the file."""
    try:
        yield
    except (UserError, ImportError):
        raise
    except Exception as error:  # a damaged workbook fails in the zip reader, the XML parser or openpyxl's own checks
        raise UserError(
            f"{name}: not a readable Excel workbook ({error}). Save it again as .xlsx, without a password."
        ) from error
