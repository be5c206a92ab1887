"""A recipe's keys and values, as a table's rules see them."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_rl.compat.table import ABSENT, Row, Table
from nemo_rl.errors import UserError


class Missing(UserError):
    """In place of a value that only running something would give. The message says how to give it."""


class Unsupported(Exception):
    """A rule's verdict, with the reason, and any native values that hold if the user goes without the key."""

    def __init__(self, reason: str, instead: dict[str, Any] | None = None) -> None:
        super().__init__(reason)
        self.instead = instead or {}


class NoEffect(Exception):
    """A rule's verdict, with the reason."""


@dataclass(frozen=True)
class Recipe:
    path: Path
    table: Table
    release: str | None  # one of the table's, if it is not the newest
    given: dict[str, Any]  # by today's spelling
    written: dict[str, str]  # how the recipe spells each
    inherited: dict[str, Any]  # defaults that are not the table's


@dataclass
class View:
    """It notes what is read, which is how a key that only steers another gets its verdict."""

    recipe: Recipe
    algorithm: str = ""
    key: str = ""  # that is being translated
    row: Row = field(default_factory=lambda: Row("", "translated"))
    read: set[str] = field(default_factory=set)

    def __getitem__(self, key: str) -> Any:
        """The recipe's value, or else the library's default."""
        self.read.add(key := self.full(key))
        if isinstance(value := self.recipe.given.get(key, self.default(key)), Missing):
            raise value
        if isinstance(self.default(key), bool) and value not in (None, True, False):
            raise UserError(f"{self.recipe.path}: {self.recipe.written[key]} must be true or false")
        return value

    @property
    def prefix(self) -> str:
        return self.row.prefix

    def default(self, key: str) -> Any:
        row = self.recipe.table.rows.get(key)
        return self.recipe.inherited.get(key, row.default if row and row.default is not ABSENT else None)

    def full(self, key: str) -> str:
        return (self.prefix + key).lstrip(".") if key.startswith(".") else key

    def has(self, key: str) -> bool:
        return self.full(key) in self.recipe.given and self[key] is not None

    def under(self, section: str) -> dict[str, Any]:
        start = f"{self.full(section)}."
        return {key.removeprefix(start): self[key] for key in self.recipe.given if key.startswith(start)}

    def find(self, name: str) -> Path | None:
        """Recipes name files from the root of their repository, which is the working folder or lies above them."""
        folders = [Path(), *self.recipe.path.absolute().parents]
        return next(filter(os.path.isfile, (folder / Path(name).expanduser() for folder in folders)), None)
