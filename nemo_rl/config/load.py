"""From a plain tree to typed options, with messages that name the key."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nemo_rl.config.compose import compose_with_expressions
from nemo_rl.config.expressions import Expressions, expression_at
from nemo_rl.config.hiding import hide_in_expression, hide_secrets
from nemo_rl.config.masking import mask
from nemo_rl.config.run import ALGORITHMS, RunConfig
from nemo_rl.config.schema import flatten, options
from nemo_rl.config.suggestions import similar_keys
from nemo_rl.errors import UserError


def load_config(algorithm: str, path: str | Path | None = None, overrides: Sequence[str] = ()) -> RunConfig:
    """Read a YAML file, apply `key=value` overrides, and check every key and type."""
    if algorithm not in ALGORITHMS:
        raise UserError(f"unknown algorithm {algorithm!r}; choose from {', '.join(ALGORITHMS)}")
    try:
        tree, expressions = compose_with_expressions(algorithm, Path(path).expanduser() if path else None, overrides)
    except UserError as error:
        raise UserError(mask(str(error))) from None
    return validate(algorithm, tree, expressions)


def validate(algorithm: str, tree: dict[str, Any], expressions: Expressions | None = None) -> RunConfig:
    """Check a plain tree. `expressions` holds the `${...}` that its values came from."""
    expressions = expressions or {}
    try:
        config = RunConfig.model_validate({"policy": {}} | tree, context=algorithm)  # so that a missing key is named
    except ValidationError as error:
        problems = [_explain(each, algorithm, expressions) for each in error.errors()]
        raise UserError(mask("\n".join(dict.fromkeys(problems)))) from None
    config.protect_secrets(expressions)
    chosen = config.generation.model_fields_set
    if algorithm == "eval" and config.eval.num_tests_per_prompt == 1 and "temperature" not in chosen:
        return config.model_copy(update={"generation": config.generation.model_copy(update={"temperature": 0.0})})
    return config


def _without_the_key(message: str) -> str:
    """A slip such as `{api_key:VALUE}` makes the value part of an unknown key's name."""
    start, found, _ = message.partition("api_key")
    return (
        f"{start}api_key: this is mistyped, misplaced or from a variable that is not set, and is not shown"
        if found
        else message
    )


def _explain(error: ErrorDetails, algorithm: str, expressions: Expressions) -> str:
    key = ".".join(map(str, error["loc"]))
    others = set(ALGORITHMS) - {algorithm, key.split(".")[0]}
    known = [name for name, _ in options() if name.split(".")[0] not in others]
    if error["type"] == "extra_forbidden":
        key = next(iter(flatten({key: error["input"]})))
        nearest = " or ".join(similar_keys(key, known))
        return _without_the_key(f"{key}: unknown key") + (f"; did you mean {nearest}?" if nearest else "")
    if error["type"] == "missing":
        return f"{key}: this key is required"
    if error["type"] == "model_type":
        return f"{key}: this is a section of keys, not a value"
    # The location of an error in a union goes on past the key.
    if not any(holder in key for holder in ("metrics", "env.rewards", "env.mix")):
        key = next((other for other in known if f"{key}.".startswith(f"{other}.")), key)
    given, shown = repr(error["input"]), _shown_input(error, key, expressions)
    if error["type"] == "value_error":
        return ": ".join(filter(None, [key, str(error["ctx"]["error"]).replace(given, shown)]))
    if "kwargs" in key:  # whatever was meant as arguments has no names yet to tell its secrets by
        return f"{key}: {error['msg']}"
    return f"{key}: {error['msg']}, not {shown}"


def _shown_input(error: ErrorDetails, key: str, expressions: Expressions) -> str:
    """Return the refused value as a message may show it."""
    path = tuple(key.split("."))
    sources = [expression_at(expressions, tuple(map(str, error["loc"])))]
    sources += [expression for own, expression in expressions.items() if own[: len(path)] == path]
    if texts := [hide_in_expression(source.text) for source in sources if source and source.variables]:
        return f"what {texts[0]} gives"
    return repr(hide_secrets(error["input"], "api_key" if key.endswith("api_key") else ""))
