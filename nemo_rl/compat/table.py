"""What each of a library's keys means here. The facts are in its YAML table, and the exceptions in its rules."""

import difflib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import yaml

Kind = Literal["translated", "without effect", "unsupported"]

TABLES = {
    "verl": "verl/rl.yaml",
    "verl-sft": "verl/sft.yaml",
    "skyrl": "skyrl/rl.yaml",
    "skyrl-sft": "skyrl/sft.yaml",
    "nemo-rl": "nemo/keys.yaml",
}
SOURCED = "source:"  # begins the key that stands for a missing file
ABSENT: Any = object()
# What a table's ROLE and UPDATE stand for.
_ROLES = {"policy": ("policy", "ALGO"), "critic": ("ppo.critic", "ppo.critic")}


@dataclass(frozen=True)
class Row:
    key: str  # a `*` in it matches any text
    kind: Kind
    prefix: str = ""  # of the keys that `when` and the rule name with a leading dot
    role: str = "policy"
    note: str = ""  # the reason, or how the meaning differs
    to: str = ""  # native keys, between spaces
    default: Any = ABSENT  # the library's own. Of an unsupported key, the value that asks for nothing
    when: Any = None  # a key that must be on, `!key` for off, {key: [values]}, or a list of those
    values: dict[Any, Any] | None = None  # each value's native one, or several native keys with theirs
    none: tuple[Any, ...] = ()  # values that mean null
    rule: str | None = None
    always: bool = False  # the rule takes null too
    part: bool = False  # another row's `when` or rule reads it

    def placed(self, target: str) -> str:
        model, update = _ROLES[self.role]
        target = re.sub("^ROLE", model, re.sub("^UPDATE", update, target))
        return {"ppo.critic.learning_rate": "ppo.value_learning_rate"}.get(target, target)


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    rules: ModuleType
    entry_points: str  # a pattern for the module or file that a script launches
    rows: dict[str, Row]
    spellings: dict[str, str] = field(default_factory=dict)  # from the start of a key to its present form
    releases: dict[str, dict[str, Any]] = field(default_factory=dict)  # the defaults that were others in each
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)  # its own Hydra configs, and what they change

    def spelled(self, key: str) -> str:
        starts = [old for old in self.spellings if key.startswith(old if old[-1] in "._" else f"{old}.") or key == old]
        return self.spellings[old] + key.removeprefix(old) if (old := max(starts, key=len, default="")) else key

    def row(self, key: str) -> Row | None:
        return self.rows.get(key) or next((row for row in self._patterns if fnmatchcase(key, row.key)), None)

    def rule(self, name: str) -> Callable[..., Any]:
        """The library's own, or one that several share."""
        return getattr(self.rules, name, None) or getattr(import_module(f"{__package__}.rules"), name)

    def unknown(self, key: str) -> str:
        if key.startswith(SOURCED):
            return "the script reads variables from this file, which is not here"
        alike = [other for other in self.rows if other[:4] == key[:4] and abs(len(other) - len(key)) < 4]
        nearest = difflib.get_close_matches(key, alike, n=1, cutoff=0.92)
        return "the key is unknown" + "".join(f"; did you mean {name}?" for name in nearest)

    @cached_property
    def _patterns(self) -> list[Row]:
        return sorted(
            (row for row in self.rows.values() if "*" in row.key), key=lambda row: (row.key[-1] == "*", -len(row.key))
        )


@cache
def load_table(name: str) -> Table:
    path = Path(__file__).parent / TABLES[name]
    content = dict(_read(path))
    rules = import_module(f"{__package__}.{path.parent.name}.rules")
    rows: dict[str, Row] = {}
    for row in (row for group in content.pop("groups") for row in _rows(group, path)):
        assert row.key not in rows or rows[row.key] == row, row.key
        rows[row.key] = row
    spellings = {
        old: new.replace("*", old.rpartition(".")[2])
        for patterns, new in content.pop("spellings").items()
        for pattern in patterns.split()
        for old in _expanded(pattern)
    }
    configs = {own: values for names, values in content.pop("configs", {}).items() for own in names.split()}
    return Table(name, rules=rules, configs=configs, rows=rows, spellings=spellings, **content)


@cache
def _read(path: Path) -> Any:
    return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def _rows(group: dict[str, Any], path: Path) -> Iterator[Row]:
    """A group's keys are `under` some prefixes, each with its role, and may all depend on a `when`. It may `include` a
    group from another file. Its keys are `translated` (to a native key, or with `Row`'s fields), or are listed under
    their reason in `without_effect` or `unsupported`, the latter with `=VALUE` where that asks for nothing."""
    if "include" in group:
        file, _, name = group["include"].partition(":")
        group = _read((path.parent / file).resolve())[name] | group
    under = group.get("under", "")
    for pattern, role in (under if isinstance(under, dict) else {under: "policy"}).items():
        for prefix in _expanded(pattern):
            for names, kind, own in _entries(group):
                own = own | {"when": [each for each in (group.get("when"), own.get("when")) if each]}
                yield from (Row(f"{prefix}.{name}".strip("."), kind, prefix, role, **own) for name in _expanded(names))


def _entries(group: dict[str, Any]) -> Iterator[tuple[str, Kind, dict[str, Any]]]:
    for names, own in group.get("translated", {}).items():
        own = {"to": own} if isinstance(own, str) else own
        yield names, "translated", own | ({"to": own["part"], "part": True} if "part" in own else {})
    for reason, names in group.get("without_effect", {}).items():
        yield from ((name, "without effect", {"note": reason}) for name in names.split())
    for reason, names in group.get("unsupported", {}).items():
        for name, equals, value in (name.partition("=") for name in names.split()):
            yield name, "unsupported", {"note": reason, "default": yaml.safe_load(value) if equals else ABSENT}


def _expanded(pattern: str) -> list[str]:
    """`a.(b|c)` is `a.b` and `a.c`."""
    if not (choice := re.search(r"\(([^()]*)\)", pattern)):
        return [pattern]
    texts = (pattern[: choice.start()] + option + pattern[choice.end() :] for option in choice[1].split("|"))
    return list(dict.fromkeys(own for text in texts for own in _expanded(text)))
