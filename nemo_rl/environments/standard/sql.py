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
    def __init__(self, services: Services) -> None:
        self._key = f"{services.key}.sql.db_path"
        self._path = Path(services.require(services.options.sql.db_path, "sql.db_path", "sql")).expanduser()
        if not self._path.exists():
            raise UserError(f"{self._key}: there is no {self._path}")
        self._files: dict[str, list[Path]] = {}
        for file in sorted(self._path.rglob("*")) if self._path.is_dir() else ():
            if file.suffix.lower() in _SUFFIXES:
                self._files.setdefault(file.stem, []).append(file)
        self.schema = lru_cache(maxsize=64)(lambda file: ";\n".join(row[0] for row in select(file, _SCHEMA, 60)[1]))

    def of(self, task: Task) -> Path:
        if self._path.is_file():
            return self._path
        found = self._files.get(str(name := column(task, "db_id")), [])
        if len(found) != 1:
            raise UserError(f"{self._key} has {len(found)} databases for {task.location}, whose db_id is {name!r}")
        return found[0]


class Sql(Environment):
    def __init__(self, services: Services) -> None:
        self._options, self._background = services.options.sql, services.background
        self._databases, self.tools = services.shared(_Databases), [self.run_sql]

    def prepare(self, task: Task) -> Task:
        file = self._databases.of(task)
        try:
            schema = self._databases.schema(file)
            select(file, f"EXPLAIN {_reference(task)}", self._options.timeout, 1)
        except (ServiceError, ToolError) as error:
            raise UserError(f"{task.location}: its reference query fails on {file}: {error}") from None
        wish = "Answer with one SQLite query in a ```sql block."
        return instructed(task, wish, before=f"{schema};" * self._options.show_schema)

    async def run_sql(self, query: str) -> str:
        """Run a SELECT on the database, and see its first rows."""
        most = self._options.max_rows_shown
        names, rows = await self._select(query, most + 1)
        lines = [" | ".join("NULL" if value is None else str(value) for value in row) for row in [names, *rows[:most]]]
        return "\n".join([*lines, *["(more rows)"] * (len(rows) > most)])

    async def step(self, message: Message) -> Transition:
        reference, text = _reference(self.task), message["content"]
        try:
            expected = (await self._select(reference))[1]
        except ToolError as error:
            raise ServiceError(f"the reference query failed: {error}") from None
        try:
            query = last_block(text, "sql", "sqlite") or between(text, "solution") or text
            rows = (await self._select(query, len(expected) + 1))[1]
        except ToolError:
            return Transition(0.0, done=True, metrics={"query_errors": 1})
        is_right = rows == expected if _is_ordered(reference) else Counter(rows) == Counter(expected)
        return Transition(float(is_right), done=True, metrics={"query_errors": 0})

    async def _select(self, query: str, most: int | None = None) -> tuple[list[str], Rows]:
        file = self._databases.of(self.task)
        return await self._background.wait_for(asyncio.to_thread(select, file, query, self._options.timeout, most))


def _reference(task: Task) -> str:
    """Spider calls it `query`, and BIRD `SQL`."""
    if not isinstance(query := column(task, "sql") or task.answer or column(task, "query"), str):
        raise UserError(f"{task.location}: the environment sql needs the right query in `answer`, `sql` or `query`")
    return query


def _is_ordered(query: str) -> bool:
    """By an ORDER BY outside all strings and brackets."""
    depth = 0
    for token in re.findall(r"'[^']*'|\"[^\"]*\"|[()]|\border\s+by\b", query, re.IGNORECASE):
        depth += (token == "(") - (token == ")")
        if not depth and token[0] in "oO":
            return True
    return False
