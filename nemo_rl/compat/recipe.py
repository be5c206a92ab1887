"""A recipe's keys and values, as a table's rules see them."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_rl.compat.table import ABSENT, KeyRule, KeyTable
from nemo_rl.errors import UserError


class Missing(UserError):
    """Stands for a value that only running something would give, and is raised if that value is needed.

    Its message says how the user can give the value.

    Attributes:
        in_a_shell: If it lacks only variables that are not set, the text that a shell would make without them.
    """

    def __init__(self, message: str, in_a_shell: str | None = None) -> None:
        super().__init__(message)
        self.in_a_shell = in_a_shell


class _NotAsAsked(Exception):
    """A reason why a key cannot run as the recipe has it, with the native values that take its place."""

    def __init__(self, reason: str, instead: dict[str, Any] | None = None) -> None:
        super().__init__(reason)
        self.instead = instead or {}


class Unsupported(_NotAsAsked):
    """Raised by a rule for a value that has no equivalent here.

    `instead` has the native values to use if the user accepts going without the key.
    """


class Replaced(_NotAsAsked):
    """Raised by a rule for a speed feature, such as FP8, in whose place an exact path runs here.

    The reason says which, and `instead` has its native values.
    """


class NoEffect(Exception):
    """Raised by a rule, with the reason, for a key that does not affect the result."""


@dataclass(frozen=True)
class Recipe:
    """A recipe that has been read, and not yet translated.

    Attributes:
        path: Its file.
        table: The table of its library's keys.
        release: The library's release, if it is one of the table's older ones.
        given: Its values, by the key that the newest release uses.
        written: For each of those keys, how the recipe spells it.
        inherited: The defaults that replace the table's, from its trainer, its release or its Hydra configs.
        own_defaults: The library's defaults as its own files give them, also for keys that the table does not know.
        version: The library's version, where `--from` or an installation gives it.
        version_origin: Where an installation's version was read.
    """

    path: Path
    table: KeyTable
    release: str | None
    given: dict[str, Any]
    written: dict[str, str]
    inherited: dict[str, Any]
    own_defaults: dict[str, Any]
    version: str | None = None
    version_origin: str | None = None


@dataclass
class View:
    """The recipe as a rule reads it. A key that begins with a dot is relative to the prefix of the current row.

    It records every key that is read. That is how a key which only steers another one gets its verdict.
    """

    recipe: Recipe
    algorithm: str = ""
    key: str = ""  # the key that is being translated
    row: KeyRule = field(default_factory=lambda: KeyRule("", "translated"))
    read: set[str] = field(default_factory=set)

    def __getitem__(self, key: str) -> Any:
        """Return the recipe's value of a key, or else the library's default."""
        key = self.full(key)
        self.read.add(key)
        default = self.default(key)
        value = self.recipe.given.get(key, default)
        if isinstance(value, Missing):
            raise value
        if isinstance(default, bool) and value not in (None, True, False):
            raise UserError(f"{self.recipe.path}: {self.recipe.written[key]} must be true or false")
        return value

    @property
    def prefix(self) -> str:
        return self.row.prefix

    def default(self, key: str) -> Any:
        """Return the library's default for a key, or None if it has none."""
        if key in self.recipe.inherited:
            return self.recipe.inherited[key]
        row = self.recipe.table.rows.get(key)
        if row is None or row.default is ABSENT:
            return None
        return row.default

    def full(self, key: str) -> str:
        """Return a key with the row's prefix in place of its leading dot, if it has one."""
        return (self.prefix + key).lstrip(".") if key.startswith(".") else key

    def has(self, key: str) -> bool:
        """Return whether the recipe itself gives a key a value other than null."""
        return self.full(key) in self.recipe.given and self[key] is not None

    def under(self, section: str) -> dict[str, Any]:
        """Return the recipe's values in a section, by their keys within it."""
        start = f"{self.full(section)}."
        return {key.removeprefix(start): self[key] for key in self.recipe.given if key.startswith(start)}

    def find(self, name: str) -> Path | None:
        """Return the file that the recipe names, or None if it is not here.

        Recipes name files from the root of their repository, which is the working folder or a folder above the
        recipe.
        """
        folders = [Path(), *self.recipe.path.absolute().parents]
        return next(filter(os.path.isfile, (folder / Path(name).expanduser() for folder in folders)), None)
