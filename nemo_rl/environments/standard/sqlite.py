"""Queries that can only read, within limits of time and size."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from nemo_rl.environments.tools.tool import ToolError
from nemo_rl.errors import ServiceError

_READ_ACTIONS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_MACHINE_FAULTS = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR}
_MAX_VALUE_BYTES = 1 << 20
_MAX_COLUMNS = 500
_MAX_RESULT_BYTES = 256 << 20

Rows = list[tuple[Any, ...]]


def select(file: Path, query: str, seconds: float, max_rows: int | None = None) -> tuple[list[str], Rows]:
    """Run a query, and return its columns' names and its first rows. Raise ToolError if the query is at fault."""
    try:
        with _open(file, seconds) as connection:
            cursor = connection.execute(query)
            rows = []
            size = 0
            for row in islice(cursor, max_rows):
                rows.append(row)
                size += sum(32 + len(value) if isinstance(value, str | bytes) else 32 for value in row)
                if size > _MAX_RESULT_BYTES:
                    raise ToolError("the result is too large")
            if cursor.description is None:
                raise ToolError("this is no query")
            return [column[0] for column in cursor.description], rows
    except (sqlite3.Error, ValueError, MemoryError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in _MACHINE_FAULTS:
            raise ServiceError(f"{file}: {error}") from error
        if code == sqlite3.SQLITE_INTERRUPT:
            raise ToolError(f"the query took more than {seconds:g} seconds") from None
        if code == sqlite3.SQLITE_AUTH:
            raise ToolError("only SELECT is allowed") from None
        raise ToolError(str(error)) from None


def _authorize(action: int, table: str | None, *_: object) -> int:
    """Allow only reading. SQLite calls this for each action of a query."""
    is_declaring = (action, table) == (sqlite3.SQLITE_UPDATE, "sqlite_master")  # a table function, such as json_each
    return sqlite3.SQLITE_OK if action in _READ_ACTIONS or is_declaring else sqlite3.SQLITE_DENY


@contextmanager
def _open(file: Path, seconds: float) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True, isolation_level=None)) as connection:
        end = time.thread_time() + seconds  # a busy machine must not fail a right query
        connection.set_progress_handler(lambda: time.thread_time() > end, 1000)
        connection.set_authorizer(_authorize)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE_BYTES)
        connection.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, _MAX_COLUMNS)
        connection.text_factory = lambda raw: raw.decode(errors="replace")
        yield connection
