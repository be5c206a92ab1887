"""From a plain tree to typed options, with messages that name the key."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nemo_rl.config.compose import compose
from nemo_rl.config.run import ALGORITHMS, RunConfig
from nemo_rl.config.schema import flatten, options
from nemo_rl.errors import UserError


def load_config(algorithm: str, path: str | Path | None = None, overrides: Sequence[str] = ()) -> RunConfig:
    """Read a YAML file, apply `key=value` overrides, and check every key and type."""
    if algorithm not in ALGORITHMS:
        raise UserError(f"unknown algorithm {algorithm!r}; choose from {', '.join(ALGORITHMS)}")
    try:
        tree = compose(algorithm, Path(path).expanduser() if path else None, overrides)
    except UserError as error:
        raise UserError(_without_the_key(str(error))) from None
    return validate(algorithm, tree)


def validate(algorithm: str, tree: dict[str, Any]) -> RunConfig:
    try:
        config = RunConfig.model_validate({"policy": {}} | tree, context=algorithm)  # so that a missing key is named
    except ValidationError as error:
        raise UserError("\n".join(dict.fromkeys(_explain(each, algorithm) for each in error.errors()))) from None
    chosen = config.generation.model_fields_set
    if algorithm == "eval" and config.eval.num_tests_per_prompt == 1 and "temperature" not in chosen:
        return config.model_copy(update={"generation": config.generation.model_copy(update={"temperature": 0.0})})
    return config


def _without_the_key(message: str) -> str:
    """A message about a mistyped `api_key` would repeat it."""
    start, found, _ = message.partition("api_key")
    return (
        f"{start}api_key: this is mistyped, misplaced or from a variable that is not set, and is not shown"
        if found
        else message
    )


def _explain(error: ErrorDetails, algorithm: str) -> str:
    key = ".".join(map(str, error["loc"]))
    others = set(ALGORITHMS) - {algorithm, key.split(".")[0]}
    known = [name for name, _ in options() if name.split(".")[0] not in others]
    if error["type"] == "extra_forbidden":
        key = next(iter(flatten({key: error["input"]})))
        misplaced = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
        nearest = difflib.get_close_matches(key, misplaced or known, n=1, cutoff=0 if misplaced else 0.6)
        return _without_the_key(f"{key}: unknown key") + (f"; did you mean {nearest[0]}?" if nearest else "")
    if error["type"] == "missing":
        return f"{key}: this key is required"
    if error["type"] == "model_type":
        return f"{key}: this is a section of keys, not a value"
    # The location of an error in a union goes on past the key.
    if not any(holder in key for holder in ("metrics", "env.rewards", "env.mix")):
        key = next((other for other in known if f"{key}.".startswith(f"{other}.")), key)
    if error["type"] == "value_error":
        return ": ".join(filter(None, [key, str(error["ctx"]["error"])]))
    may_be_a_secret = key.endswith("api_key") or "kwargs" in key or "://" in repr(error["input"])
    return f"{key}: {error['msg']}" + ("" if may_be_a_secret else f", not {error['input']!r}")
