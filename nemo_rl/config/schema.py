"""The options by their dotted keys."""

from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from nemo_rl.config.run import RunConfig
from nemo_rl.config.section import Section

SCHEMA_FILE = Path(__file__).with_name("schema.json")


@cache
def options(section: type[Section] = RunConfig, prefix: str = "") -> tuple[tuple[str, FieldInfo], ...]:
    """Return every option's dotted key, with its field."""
    found: list[tuple[str, FieldInfo]] = []
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            found += options(field.annotation, f"{prefix}{name}.")
        else:
            found.append((prefix + name, field))
    return tuple(found)


def changed_keys(config: RunConfig) -> list[str]:
    """The options that are not at their defaults."""
    return [key for key, field in options() if attrgetter(key)(config) != field.get_default(call_default_factory=True)]


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A tree's leaves."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        is_branch = isinstance(value, dict) and value
        flat |= flatten(value, f"{prefix}{key}.") if is_branch else {f"{prefix}{key}": value}
    return flat


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            if not isinstance(node.get(section), dict):
                node[section] = {}
            node = node[section]
        node[name] = value
    return tree
