"""From a plain tree to typed options, with messages that name the key."""

import difflib
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nemo_rl.config.compose import compose
from nemo_rl.config.run import RunConfig
from nemo_rl.config.schema import flatten, options
from nemo_rl.errors import UserError

ALGORITHMS = ("grpo",)


def load_config(algorithm: str, path: str | Path | None = None, overrides: Sequence[str] = ()) -> RunConfig:
    """Read a YAML file, apply `key=value` overrides, and check every key and type."""
    if algorithm not in ALGORITHMS:
        raise UserError(f"unknown algorithm {algorithm!r}; choose from {', '.join(ALGORITHMS)}")
    tree = compose(algorithm, Path(path).expanduser() if path else None, overrides)
    try:
        return RunConfig.model_validate({"policy": {}, "data": {}} | tree)  # so that a missing key is named
    except ValidationError as error:
        raise UserError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from error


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
    given = "" if key.endswith("_kwargs") else f", not {error['input']!r}"  # those may hold secrets
    return f"{key}: {error['msg']}{given}"
