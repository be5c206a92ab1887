"""A row's own columns as JSON values, for the files that `generate` and `eval` write."""

import base64
import datetime
import io
import math
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from nemo_rl.data.columns import parse_cell
from nemo_rl.data.files import RawRow
from nemo_rl.data.media import as_seen
from nemo_rl.data.media_files import is_picture
from nemo_rl.data.media_rows import folder_of
from nemo_rl.data.parsing import RowParser
from nemo_rl.data.task import Task


@dataclass(frozen=True)
class _TaskWithMedia(Task):
    """A task whose `row` has markers, together with the columns that name or hold its images and videos."""

    written: dict[str, Any] = field(default_factory=dict)


def task_with_own_columns(parser: RowParser, row: RawRow, dataset: str) -> Task:
    """Parse a row as `RowParser.task` does, and keep what `own_columns` needs."""
    task = parser.task(row, dataset)
    if row.written is None:
        return task
    written = {}
    for name, value in row.written.items():
        has_media = name not in row.values or as_json(value) != as_json(row.values[name])
        written[name] = as_json(_with_full_paths(value, folder_of(row)) if has_media else value)
    return _TaskWithMedia(**vars(task), written=written)


def own_columns(task: Task) -> dict[str, Any]:
    """Return the columns of a task's row as they were written."""
    return task.written if isinstance(task, _TaskWithMedia) else as_json(task.row)


def without_own_media(task: Task) -> Task:
    """Return a task that is small enough to send to a reward."""
    return Task(**{each.name: getattr(task, each.name) for each in fields(Task)})


def as_json(value: Any) -> Any:
    """Return a value as JSON can hold it.

    NaN and infinity become null, a date its ISO text, and bytes or a picture a `data:` URL.
    """
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
    if is_picture(value):
        file = io.BytesIO()
        as_seen(value).save(file, "PNG")
        return as_json(file.getvalue())
    if hasattr(value, "tolist"):  # an array, a tensor or one of NumPy's scalars
        return as_json(value.tolist())
    return str(value)


def _with_full_paths(value: Any, folder: Path) -> Any:
    """Spell out the paths that are relative to the row's file, because the row is about to be saved elsewhere."""
    if isinstance(value, dict):
        is_text = {key: key in ("text", "content", "role", "type") and isinstance(value[key], str) for key in value}
        return {key: item if is_text[key] else _with_full_paths(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_full_paths(item, folder) for item in value]
    if not isinstance(value, str):
        return value
    if isinstance(entries := parse_cell(value), list):  # a CSV cell that names several
        return _with_full_paths(entries, folder)
    name = value.removeprefix("file://")
    is_file = os.path.isfile  # Path.is_file raises for a text that is too long to be a path
    return str((folder / name).absolute()) if is_file(folder / name) and not is_file(name) else value
