"""The rows of a data set that was given as an object: a `Dataset`, a pandas DataFrame or a list of dicts."""

import datetime
import decimal
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nemo_rl.config.objects import is_instance_of
from nemo_rl.data.files import RawRow
from nemo_rl.data.media_files import is_picture
from nemo_rl.data.readers.limits import MAX_DEPTH, too_deep
from nemo_rl.errors import UserError

# What a Parquet file's cells can be, beside lists and dicts.
_SCALARS = (str, int, float, bytes, decimal.Decimal, datetime.date, datetime.time, datetime.timedelta)


def read_object(data: Any, name: str) -> Iterator[RawRow]:
    """Yield the rows with the plain values that a file would give. `name` is what messages call the data."""
    for number, values in enumerate(_records(data, name), 1):
        location = f"{name}, row {number}"
        if not isinstance(values, Mapping):
            raise UserError(f"{location}: a row must be a dict, not a value of type {type(values).__name__}")
        yield RawRow({str(column): _plain(value, str(column), location) for column, value in values.items()}, location)


def _records(data: Any, name: str) -> Iterable[Any]:
    """Return the rows of any supported object as dicts."""
    if is_instance_of(data, "pandas", "DataFrame"):
        return _frame_records(data, name)
    if is_instance_of(data, "datasets", "Dataset") and data.format["type"] == "custom":
        return data  # the rows are what the user's `with_transform` makes of them
    if is_instance_of(data, "datasets", "Dataset", "IterableDataset"):
        return data.with_format(None)  # a format such as "torch" rounds numbers and hides columns
    return data


def _frame_records(frame: Any, name: str) -> Iterator[dict[Any, Any]]:
    """Yield a DataFrame's rows as dicts. A named index counts as a column."""
    if not frame.columns.is_unique:
        raise UserError(f"{name} has several columns named {frame.columns[frame.columns.duplicated()][0]!r}")
    if named_levels := [level for level in frame.index.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(named_levels)
    pandas = sys.modules["pandas"]
    for cells in frame.itertuples(index=False, name=None):
        # pandas marks a missing value as NaN, NA or NaT, by the column's type.
        values = [None if pandas.isna(cell) is True else cell for cell in cells]
        yield dict(zip(frame.columns, values, strict=True))


def _plain(value: Any, column: str, location: str, depth: int = 1) -> Any:
    """Convert a cell to plain Python values, or refuse one that no data file could hold."""
    if depth > MAX_DEPTH:
        raise too_deep(location)
    if hasattr(value, "tolist"):  # an array, a tensor or one of NumPy's scalars
        value = value.tolist()
    if value is None or isinstance(value, _SCALARS) or is_picture(value):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_plain(item, column, location, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item, column, location, depth + 1) for key, item in value.items()}
    raise UserError(
        f"{location}: the column {column!r} holds a value of type {type(value).__name__}. "
        "A row can hold text, numbers, dates, pictures, lists and dicts. Convert or remove that column."
    )
