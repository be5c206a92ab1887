"""The tables that say what each of a library's keys means here.

Each library has a YAML table. Where a key needs code, its row names a function in that library's `rules`.
"""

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

Kind = Literal["translated", "without effect", "replaced", "unsupported"]

TABLES = {
    "verl": "verl/rl.yaml",
    "verl-sft": "verl/sft.yaml",
    "skyrl": "skyrl/rl.yaml",
    "skyrl-sft": "skyrl/sft.yaml",
    "nemo-rl": "nemo/keys.yaml",
    "trl": "trl/keys.yaml",
}
SOURCED = "source:"  # the prefix of the key that stands for a sourced file which is missing
ABSENT: Any = object()  # a row has no default, which is not the same as a default of null
# For each role, the native sections that ROLE and UPDATE stand for in a table.
_ROLES = {"policy": ("policy", "ALGO"), "critic": ("ppo.critic", "ppo.critic")}


@dataclass(frozen=True)
class KeyRule:
    """One key of another library, and what becomes of it.

    Attributes:
        key: The key. A `*` in it matches any text.
        kind: Whether it is translated, without effect, replaced by an exact path, or unsupported.
        prefix: The section of the keys that `when` and the rule name with a leading dot.
        role: Whose option it is: "policy" or "critic".
        note: The reason for its kind, or how its meaning differs here.
        to: The native keys that it sets, separated by spaces.
        default: The library's default. For a replaced or unsupported key, the value that leaves the feature off.
        when: When it has an effect: a key that must be on, `!key` for off, `{key: [values]}`, or a list of those.
        values: For each of its values, the native value, or a dict of native keys and values.
        none: Its values that mean null.
        rule: The name of the function that translates its value.
        always: Whether the rule is called for null too.
        part: Whether it is only read by another row's `when` or rule.
    """

    key: str
    kind: Kind
    prefix: str = ""
    role: str = "policy"
    note: str = ""
    to: str = ""
    default: Any = ABSENT
    when: Any = None
    values: dict[Any, Any] | None = None
    none: tuple[Any, ...] = ()
    rule: str | None = None
    always: bool = False
    part: bool = False

    def placed(self, target: str) -> str:
        """Return a native key with ROLE or UPDATE replaced by the section of this row's role."""
        model_section, update_section = _ROLES[self.role]
        target = re.sub("^UPDATE", update_section, target)
        target = re.sub("^ROLE", model_section, target)
        if target == "ppo.critic.learning_rate":
            return "ppo.value_learning_rate"
        return target


@dataclass(frozen=True)
class KeyTable:
    """All that is known about one library's keys.

    Attributes:
        name: The name that `--from` takes.
        title: The library and its release, for messages.
        rules: The module of its rules.
        entry_points: A regular expression for the module or file that its scripts launch.
        rows: Its rows by key.
        spellings: For an old key or the start of one, the present form.
        packages: The Python packages that the library has been, each with the prefix of its releases' names.
        trainers: If the library has several trainers that share its keys, the defaults of each.
        releases: Its older releases, the oldest first. Each stands for the versions since the one before, and may have:
            defaults: Those that differ from the next release's.
            trainers: The same, for single trainers.
            unless: For a key, the defaults that hold unless the recipe turns that key on.
            lacks: Patterns of `key` or `key=value` that came only after it.
            last_with: Patterns that no later release takes.
        configs: The library's own Hydra configs, and the defaults that each changes.
        features: For a pattern of keys, the condition under which their feature is on, in the form of a row's `when`.
            With `[]` it is always on, even in a section that has `enabled: false`.
        spells_out_defaults: Whether the first file of a recipe's `defaults:` chain holds the library's own defaults.
    """

    name: str
    title: str
    rules: ModuleType
    entry_points: str
    rows: dict[str, KeyRule]
    spellings: dict[str, str] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    trainers: dict[str, dict[str, Any]] = field(default_factory=dict)
    releases: dict[str, dict[str, Any]] = field(default_factory=dict)
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    features: dict[str, Any] = field(default_factory=dict)
    spells_out_defaults: bool = False

    @property
    def newest_release(self) -> str:
        """The release whose defaults the rows have, which ends the title."""
        return self.title.rpartition(" ")[2]

    def spelled(self, key: str) -> str:
        """Return a key as the newest release spells it. The longest matching old spelling decides."""
        matches = [old for old in self.spellings if key == old or key.startswith(old if old[-1] in "._" else f"{old}.")]
        if not matches:
            return key
        longest = max(matches, key=len)
        return self.spellings[longest] + key.removeprefix(longest)

    def row(self, key: str) -> KeyRule | None:
        """Return a key's own row, or else the most specific pattern that matches it."""
        return self.rows.get(key) or next((row for row in self._patterns if fnmatchcase(key, row.key)), None)

    def rule(self, name: str) -> Callable[..., Any]:
        """Return the library's own rule of this name, or else the shared one."""
        return getattr(self.rules, name, None) or getattr(import_module(f"{__package__}.rules"), name)

    def unknown(self, key: str) -> str:
        """Return what to tell the user about a key that has no row."""
        if key.startswith(SOURCED):
            return "the script reads variables from this file, which is not here"
        if nearest := self.nearest(key):
            return f"the key is unknown; did you mean {nearest}?"
        return "the key is unknown"

    def nearest(self, key: str) -> str | None:
        """Return the known key that an unknown one may be a misspelling of."""
        # difflib is slow, so it only gets the keys that start alike and are about as long.
        candidates = [other for other in self.rows if other[:4] == key[:4] and abs(len(other) - len(key)) < 4]
        return next(iter(difflib.get_close_matches(key, candidates, n=1, cutoff=0.92)), None)

    @cached_property
    def _patterns(self) -> list[KeyRule]:
        """The rows with a `*` in their key, the most specific first."""
        patterns = [row for row in self.rows.values() if "*" in row.key]
        return sorted(patterns, key=lambda row: (row.key.endswith("*"), -len(row.key)))


@cache
def load_table(name: str) -> KeyTable:
    """Return the table of one of `TABLES`."""
    path = Path(__file__).parent / TABLES[name]
    content = dict(_read(path))
    rules = import_module(f"{__package__}.{path.parent.name}.rules")

    rows: dict[str, KeyRule] = {}
    included = set()  # the keys for which a later group may have a row of the library's own
    for group in content.pop("groups"):
        for row in _rows(group, path):
            assert row.key in included or rows.get(row.key, row) == row, row.key
            rows[row.key] = row
            if "include" in group:
                included.add(row.key)

    spellings = {}
    for patterns, new in content.pop("spellings").items():
        for pattern in patterns.split():
            for old in _expand_choices(pattern):
                spellings[old] = new.replace("*", old.rpartition(".")[2])  # `*` is the old key's last part

    configs = {config: values for names, values in content.pop("configs", {}).items() for config in names.split()}
    features = {
        keys: when
        for patterns, when in content.pop("features", {}).items()
        for pattern in patterns.split()
        for keys in _expand_choices(pattern)
    }
    return KeyTable(name, rules=rules, configs=configs, features=features, rows=rows, spellings=spellings, **content)


@cache
def _read(path: Path) -> Any:
    return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def _rows(group: dict[str, Any], path: Path) -> Iterator[KeyRule]:
    """Yield the rows of one group of a YAML table.

    A group may have:
        under: The prefixes of its keys, each with its role.
        when: A condition on all its keys.
        include: A group in another file, as FILE:NAME.
        translated: Keys, each with a native key or with the fields of a `KeyRule`.
        without_effect: Keys, listed under their reason.
        replaced: Keys of speed features that are not exact, listed under what runs here instead. As for `unsupported`.
        unsupported: Keys, listed under their reason. `KEY=VALUE` gives the value that leaves the feature off.
    """
    if "include" in group:
        file, _, name = group["include"].partition(":")
        group = _read((path.parent / file).resolve())[name] | group
    under = group.get("under", "")
    roles = under if isinstance(under, dict) else {under: "policy"}
    for pattern, role in roles.items():
        for prefix in _expand_choices(pattern):
            for names, kind, fields in _entries(group):
                conditions = [when for when in (group.get("when"), fields.get("when")) if when]
                fields = fields | {"when": conditions}
                for name in _expand_choices(names):
                    yield KeyRule(f"{prefix}.{name}".strip("."), kind, prefix, role, **fields)


def _entries(group: dict[str, Any]) -> Iterator[tuple[str, Kind, dict[str, Any]]]:
    """Yield each entry of a group: the pattern of its keys, their kind, and the other fields of their rows."""
    for names, entry in group.get("translated", {}).items():
        fields = {"to": entry} if isinstance(entry, str) else entry
        if "part" in fields:  # in YAML it holds the native keys
            fields = fields | {"to": fields["part"], "part": True}
        yield names, "translated", fields
    for reason, names in group.get("without_effect", {}).items():
        for name in names.split():
            yield name, "without effect", {"note": reason}
    refused: tuple[Kind, ...] = ("replaced", "unsupported")
    for kind in refused:
        for reason, names in group.get(kind, {}).items():
            for entry in names.split():
                name, equals, value = entry.partition("=")
                yield name, kind, {"note": reason, "default": yaml.safe_load(value) if equals else ABSENT}


def _expand_choices(pattern: str) -> list[str]:
    """Return all the keys that a pattern stands for: `a.(b|c)` gives `a.b` and `a.c`."""
    choice = re.search(r"\(([^()]*)\)", pattern)
    if not choice:
        return [pattern]
    keys = []
    for option in choice[1].split("|"):
        keys += _expand_choices(pattern[: choice.start()] + option + pattern[choice.end() :])
    return list(dict.fromkeys(keys))
