"""List the options by their dotted keys, and convert between dotted keys and nested dicts."""

from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeGuard

from pydantic.fields import FieldInfo

from nemo_rl.config.run import RunConfig
from nemo_rl.config.section import Section

SCHEMA_FILE = Path(__file__).with_name("schema.json")


def is_section(annotation: Any) -> TypeGuard[type[Section]]:
    """Return whether a field of this type is a section of options, and not a single option."""
    return isinstance(annotation, type) and issubclass(annotation, Section)


@cache
def options(section: type[Section] = RunConfig, prefix: str = "") -> tuple[tuple[str, FieldInfo], ...]:
    """Return every option's dotted key, with its field."""
    found: list[tuple[str, FieldInfo]] = []
    for name, field in section.model_fields.items():
        if is_section(field.annotation):
            found += options(field.annotation, f"{prefix}{name}.")
        else:
            found.append((prefix + name, field))
    return tuple(found)


def changed_keys(config: RunConfig) -> list[str]:
    """Return the keys of the options that are not at their defaults."""
    return [key for key, field in options() if attrgetter(key)(config) != field.get_default(call_default_factory=True)]


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a nested dict's leaves by their dotted keys. An empty dict counts as a leaf."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    """Return the nested dict that has these dotted keys. This is the inverse of `flatten`."""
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
