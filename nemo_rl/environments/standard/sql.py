"""Text-to-SQL: a query is right if it gives the rows that the reference gives."""

import asyncio
import re
from collections import Counter
from functools import lru_cache
from pathlib import Path

from nemo_rl.data.task import Message, Task
from nemo_rl.environments.interface import Environment, Transition
from nemo_rl.environments.services import Services
from nemo_rl.environments.standard.reading import between, column, instructed, last_block
from nemo_rl.environments.standard.sqlite import Rows, select
from nemo_rl.environments.tools.tool import ToolError
from nemo_rl.errors import ServiceError, UserError

_SUFFIXES = (".sqlite", ".sqlite3", ".db")
_SCHEMA = "SELECT sql FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite!_%' ESCAPE '!'"


class _Databases:
    """The SQLite files under `sql.db_path`, by their names."""

    def __init__(self, services: Services) -> None:
        self._key = f"{services.key}.sql.db_path"
        self._path = Path(services.require(services.options.sql.db_path, "sql.db_path", "sql")).expanduser()
        if not self._path.exists():
            raise UserError(f"{self._key}: there is no {self._path}")
        self._files: dict[str, list[Path]] = {}
        for file in sorted(self._path.rglob("*")):  # none, if the path is a file
            if file.suffix.lower() in _SUFFIXES:
                self._files.setdefault(file.stem, []).append(file)
        self.schema = lru_cache(maxsize=64)(_read_schema)

    def of(self, task: Task) -> Path:
        """Return the database that a row asks about."""
        if self._path.is_file():
            return self._path
        name = column(task, "db_id")
        found = self._files.get(str(name), [])
        if len(found) != 1:
            raise UserError(f"{self._key} has {len(found)} databases for {task.location}, whose db_id is {name!r}")
        return found[0]


class Sql(Environment):
    """The policy may explore with the tool `run_sql`, and answers with one query."""

    def __init__(self, services: Services) -> None:
        self._options = services.options.sql
        self._background = services.background
        self._databases = services.shared(_Databases)
        self.tools = [self.run_sql]

    def prepare(self, task: Task) -> Task:
        file = self._databases.of(task)
        try:
            schema = self._databases.schema(file)
            select(file, f"EXPLAIN {_reference(task)}", self._options.timeout, 1)
        except (ServiceError, ToolError) as error:
            raise UserError(f"{task.location}: its reference query fails on {file}: {error}") from None
        shown_schema = f"{schema};" if self._options.show_schema else ""
        return instructed(task, "Answer with one SQLite query in a ```sql block.", before=shown_schema)

    async def run_sql(self, query: str) -> str:
        """Run a SELECT on the database, and see its first rows."""
        max_rows = self._options.max_rows_shown
        names, rows = await self._select(query, max_rows + 1)
        lines = [
            " | ".join("NULL" if value is None else str(value) for value in row) for row in [names, *rows[:max_rows]]
        ]
        if len(rows) > max_rows:
            lines.append("(more rows)")
        return "\n".join(lines)

    async def step(self, message: Message) -> Transition:
        reference = _reference(self.task)
        text = message["content"]
        try:
            _, expected = await self._select(reference)
        except ToolError as error:
            raise ServiceError(f"the reference query failed: {error}") from None
        try:
            query = last_block(text, "sql", "sqlite") or between(text, "solution") or text
            _, rows = await self._select(query, len(expected) + 1)
        except ToolError:
            return Transition(0.0, done=True, metrics={"query_errors": 1})
        is_right = rows == expected if _is_ordered(reference) else Counter(rows) == Counter(expected)
        return Transition(float(is_right), done=True, metrics={"query_errors": 0})

    async def _select(self, query: str, max_rows: int | None = None) -> tuple[list[str], Rows]:
        file = self._databases.of(self.task)
        return await self._background.wait_for(asyncio.to_thread(select, file, query, self._options.timeout, max_rows))


def _read_schema(file: Path) -> str:
    _, rows = select(file, _SCHEMA, seconds=60)
    return ";\n".join(row[0] for row in rows)


def _reference(task: Task) -> str:
    """Return the row's right query. Spider calls that column `query`, and BIRD `SQL`."""
    query = column(task, "sql") or task.answer or column(task, "query")
    if not isinstance(query, str):
        raise UserError(f"{task.location}: the environment sql needs the right query in `answer`, `sql` or `query`")
    return query


def _is_ordered(query: str) -> bool:
    """Whether a query has an ORDER BY outside all strings and brackets."""
    depth = 0
    for token in re.findall(r"'[^']*'|\"[^\"]*\"|[()]|\border\s+by\b", query, re.IGNORECASE):
        if token == "(":
            depth += 1
        elif token == ")":
            depth -= 1
        elif depth == 0 and token.lower().startswith("order"):
            return True
    return False
