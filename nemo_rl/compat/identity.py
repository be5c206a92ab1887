"""Which library, trainer and release a recipe is for.

The same keys mean another experiment under other defaults, so nothing here guesses. Where the recipe, `--from` and
the installation leave several readings open, all are returned, and `reading.py` compares what they give.
"""

import re
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from nemo_rl.compat.installation import find_installations
from nemo_rl.compat.table import ABSENT, TABLES, KeyTable, load_table
from nemo_rl.errors import UserError


class Identity(NamedTuple):
    """One reading of what a recipe is for.

    Attributes:
        table: The table of its library's keys.
        trainer: One of the table's trainers, if it has several.
        release: One of the table's older releases, or None for the newest.
        version: The library's version, where that is known.
        origin: Where the version was read.
        source: The folder of the library's package, where that is known.
    """

    table: KeyTable
    trainer: str | None = None
    release: str | None = None
    version: str | None = None
    origin: str | None = None
    source: Path | None = None

    @property
    def choice(self) -> str:
        """The value of `--from` that chooses this reading."""
        release = self.release or (self.table.newest_release if self.table.releases else None)
        return "-".join(filter(None, [self.table.name, self.trainer, release]))

    def defaults(self, values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the defaults that replace the table's, and all those that the library's own files give."""
        table = self.table
        changed = {"trainer": self.trainer, **table.trainers[self.trainer]} if self.trainer else {}
        releases = list(table.releases)
        for name in reversed(releases[releases.index(self.release) :] if self.release else []):
            release = table.releases[name]
            changed |= release.get("defaults", {}) | release.get("trainers", {}).get(self.trainer, {})
            for key, defaults in release.get("unless", {}).items():
                changed |= {} if values.get(key) else defaults
        if not self.source:
            return changed, {}

        # Between two releases a checkout has the number of one and the defaults of either, so its files decide.
        own: dict[str, Any] = {}
        for key, value in table.rule("own_defaults")(self.source, table.name, self.trainer).items():
            if value is not None or table.spelled(key) not in own:  # an old spelling is left at null
                own[table.spelled(key)] = value
        stated = {key for key, row in table.rows.items() if row.kind == "translated" and row.default is not ABSENT}
        stated |= set(table.trainers.get(self.trainer or "", ()))
        return changed | {key: own[key] for key in stated if own.get(key) is not None}, own


def identify(path: Path, chosen: str | None, values: dict[str, Any]) -> list[Identity]:
    """Return each reading that the recipe's keys, `--from` and the installation allow. The newest release is last."""
    library, trainer, version = _parse_choice(chosen) if chosen else (None, None, None)
    identities = []
    for table in _possible_tables(path, library, values):
        identity = Identity(table, trainer or _trainer(table, path, values))
        identities += _possible_releases(identity, path, version, values)
    return identities


def _parse_choice(chosen: str) -> tuple[str, str | None, str | None]:
    """Split `--from` into a table's name, a trainer and a version, as in `trl-dpo-0.18`."""
    for name in sorted(TABLES, key=len, reverse=True):
        table = load_table(name)
        trainers = "|".join(table.trainers) or "(?!)"
        prefixes = "|".join(table.packages.values())
        if found := re.fullmatch(rf"{name}(?:-({trainers}))?(?:-((?:{prefixes})\d+\.\d+(?:\.\d+)?))?", chosen.lower()):
            return name, found[1], found[2]
    names = [f"{name}-{trainer}".rstrip("-") for name in TABLES for trainer in ("", *load_table(name).trainers)]
    raise UserError(f"--from: choose from {', '.join(names)}, not {chosen!r}. A version may follow, as in skyrl-0.3.")


def _possible_tables(path: Path, library: str | None, values: dict[str, Any]) -> list[KeyTable]:
    """Return the tables that fit the recipe best. With `--from verl`, that may be verl's SFT."""
    tables = [load_table(name) for name in TABLES if not library or f"{name}-".startswith(f"{library}-")]

    def fit(table: KeyTable) -> tuple[bool, int, bool]:
        """Score a table, first by the entry point and then by the keys. An exact key counts more than a pattern."""
        knows_entry_point = bool(re.search(table.entry_points, values.get("entry_point", "")))
        rows = [table.row(table.spelled(key)) for key in values]
        return knows_entry_point, sum(1 if "*" in row.key else 3 for row in rows if row), table.name == library

    fits = [fit(table) for table in tables]
    if not library and not any(max(fits)):
        raise UserError(f"{path} has no key of verl, SkyRL, NeMo RL or TRL")
    return [table for table, score in zip(tables, fits, strict=True) if score == max(fits)]


def _trainer(table: KeyTable, path: Path, values: dict[str, Any]) -> str | None:
    if not table.trainers:
        return None
    possible = table.rule("possible_trainers")(path, values, table)
    if len(possible) > 1:
        choices = ", ".join(f"{table.name}-{trainer}" for trainer in possible)
        raise UserError(f"{path} does not show which trainer it is for. Add --from with one of {choices}.")
    return str(possible[0])


def _possible_releases(identity: Identity, path: Path, version: str | None, values: dict[str, Any]) -> list[Identity]:
    """Return the one release that `--from` or the installation gives, or else all that have the recipe's keys."""
    table = identity.table
    possible = _releases_with_keys(table, values)
    if version:
        # A bare number is that of the package which the script launches.
        versions = [prefix + version for prefix in table.packages.values() if version[0].isdigit()]
        version = next((name for name in versions if _release_of(table, name) in possible), version)
        return [identity._replace(release=_release_of(table, version), version=version)]
    for found in find_installations(list(table.packages), path):
        version = table.packages[found.package] + found.version
        release = _release_of(table, version)
        if found.is_checkout and release not in possible and release and _next_release(table, release) == possible[0]:
            release = possible[0]  # a checkout keeps its number until the next release
        if release in possible:  # or else the recipe was not written for this copy
            return [identity._replace(release=release, version=version, origin=found.origin, source=found.folder)]
    if len(possible) == 1:
        return [identity._replace(release=possible[0], version=possible[0])]
    return [identity._replace(release=release) for release in possible]


def _releases_with_keys(table: KeyTable, values: dict[str, Any]) -> list[str | None]:
    """Return the releases that would take the recipe's keys, or all if its keys contradict each other."""
    settings = [*values, *(f"{key}={value}" for key, value in values.items() if isinstance(value, str))]

    def uses(patterns: str) -> bool:
        return any(fnmatchcase(setting, pattern) for pattern in patterns.split() for setting in settings)

    releases: list[str | None] = [*table.releases, None]
    first = 0
    last = len(releases) - 1
    for index, release in enumerate(table.releases.values()):
        if uses(release.get("lacks", "")):
            first = index + 1
        if uses(release.get("last_with", "")):
            last = min(last, index)
    return releases[first : last + 1] or releases


def _next_release(table: KeyTable, release: str) -> str | None:
    return dict(pairwise(table.releases)).get(release)


def _release_of(table: KeyTable, version: str) -> str | None:
    """Return the release that a version counts as: the first of its package that is not older."""
    prefix, number = _split(version)
    of_package = [name for name in table.releases if _split(name)[0] == prefix]
    # A package with a prefix has been given up, so its last release stands for any later number.
    latest = of_package[-1] if prefix and of_package else None
    return next((name for name in of_package if _split(name)[1] >= number), latest)


def _split(version: str) -> tuple[str, list[int]]:
    """Split `train-0.3.1` into its package's prefix and its major and minor numbers."""
    prefix, _, number = version.rpartition("-")
    return prefix, [int(part) for part in number.split(".")[:2]]
