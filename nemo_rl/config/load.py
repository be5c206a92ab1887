"""From a plain tree to typed options, with messages that name the key."""

import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from nemo_rl.config.compose import compose
from nemo_rl.config.run import RunConfig
from nemo_rl.config.section import Section
from nemo_rl.errors import UserError

ALGORITHMS = ("grpo",)


def load_config(algorithm: str, path: str | Path | None = None, overrides: Sequence[str] = ()) -> RunConfig:
    """Read a YAML file, apply `key=value` overrides, and check every key and type."""
    if algorithm not in ALGORITHMS:
        raise UserError(f"unknown algorithm {algorithm!r}; choose from {', '.join(ALGORITHMS)}")
    tree = compose(algorithm, Path(path).expanduser() if path else None, overrides)
    # A heading with nothing under it is null in YAML. Required sections are opened so that the missing key is named.
    empty = [key for key, value in tree.items() if value is None and _is_section(RunConfig.model_fields.get(key))]
    tree = {"policy": {}, "data": {}} | {key: value for key, value in tree.items() if key not in empty}
    try:
        return RunConfig.model_validate(tree)
    except ValidationError as error:
        raise UserError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from error


def options(section: type[Section] = RunConfig, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every option, by its dotted key."""
    for name, field in section.model_fields.items():
        if _is_section(field):
            yield from options(field.annotation, f"{prefix}{name}.")  # type: ignore[arg-type]
        else:
            yield prefix + name, field


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A tree's leaves, by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        is_branch = isinstance(value, dict) and value
        flat |= flatten(value, f"{prefix}{key}.") if is_branch else {f"{prefix}{key}": value}
    return flat


def _is_section(field: FieldInfo | None) -> bool:
    return field is not None and isinstance(field.annotation, type) and issubclass(field.annotation, Section)


def _explain(error: ErrorDetails) -> str:
    known = [key for key, _ in options()]
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        key = next(iter(flatten({key: error["input"]})))
        misplaced = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
        nearest = difflib.get_close_matches(key, misplaced or known, n=1, cutoff=0 if misplaced else 0.6)
        return f"{key}: unknown key" + (f"; did you mean {nearest[0]}?" if nearest else "")
    if error["type"] == "missing":
        return f"{key}: this key is required"
    if error["type"] == "value_error":
        return ": ".join(filter(None, [key, str(error["ctx"]["error"])]))
    if error["type"] == "model_type":
        return f"{key}: this is a section of keys, not a value"
    # The location of an error in a union goes on past the key.
    key = next((other for other in known if f"{key}.".startswith(f"{other}.")), key)
    return f"{key}: {error['msg']}, not {error['input']!r}"
