"""From a plain tree to typed options, with messages that name the key."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nemo_rl.config.compose import compose_with_expressions
from nemo_rl.config.expressions import Expressions, expression_at
from nemo_rl.config.hiding import hide_in_expression, hide_secrets
from nemo_rl.config.masking import mask
from nemo_rl.config.objects import kind_of, resolve
from nemo_rl.config.overrides import read_overrides, referenced_objects
from nemo_rl.config.reward_lists import with_named_rewards
from nemo_rl.config.run import ALGORITHMS, RunConfig, section_of
from nemo_rl.config.schema import flatten, options
from nemo_rl.config.suggestions import similar_keys
from nemo_rl.config.trainable import with_trainable_parts
from nemo_rl.errors import UserError


def load_config(
    algorithm: str, path: str | Path | None = None, overrides: Mapping[str, Any] | Sequence[str] | None = ()
) -> RunConfig:
    """Read a YAML file, apply the overrides, and check every key and type.

    Args:
        algorithm: `sft`, `dpo`, `kto`, `rm`, `grpo`, `ppo`, `distill`, `eval` or `generate`.
        path: A YAML file. Without one, the overrides apply to the defaults.
        overrides: A dict of dotted keys or nested sections, or a list of `key=value` texts as on the command line.
            In a dict, a key that takes `PATH.py:NAME`, a data set, a model or a tokenizer also takes the object.

    Example:
        config = load_config("grpo", overrides={
            "policy.model_name": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "data.dataset_name": [{"prompt": "Name a colour."}, {"prompt": "Name a fruit."}],
            "grpo": {"max_num_steps": 10, "env.reward": lambda response: -len(response)},
        })
    """
    _check_arguments(algorithm, path, overrides)
    file = Path(path).expanduser() if path else None
    only_generates = algorithm == "generate"
    if only_generates:  # which has the keys of `eval`
        algorithm = "eval"
    try:
        if isinstance(overrides, Mapping):
            # `_given` keeps the objects alive until the config does.
            sections, _given = read_overrides(overrides)
            tree, expressions = compose_with_expressions(algorithm, file, sections)
        else:
            tree, expressions = compose_with_expressions(algorithm, file, overrides or ())
    except UserError as error:
        raise UserError(mask(str(error))) from None
    for name in ALGORITHMS:
        if isinstance(tree.get(name), dict) and isinstance(tree[name].get("env"), dict):
            tree[name]["env"] = with_named_rewards(tree[name]["env"], f"{name}.env")
    objects = referenced_objects(tree)
    _train_what_loaded_models_mark(tree, algorithm)
    if only_generates:
        _drop_the_default_reward(tree)
    config = validate("generate" if only_generates else algorithm, tree, expressions)
    for given in objects:
        if given.kind == "model":
            given.tokenizer_name = config.policy.tokenizer_name
    config.keep_alive(objects)
    return config


def _check_arguments(algorithm: Any, path: Any, overrides: Any) -> None:
    if not isinstance(algorithm, str):
        raise UserError(f"load_config: the first argument is the algorithm's name, one of {', '.join(ALGORITHMS)}")
    if algorithm not in (*ALGORITHMS, "generate"):
        raise UserError(f"unknown algorithm {algorithm!r}; choose from {', '.join(ALGORITHMS)}")
    if not isinstance(path, str | os.PathLike | None):
        raise UserError(
            f"load_config: the second argument is a YAML file's path, not a value of type {type(path).__name__}. "
            "Pass options as overrides={...}."
        )
    is_texts = isinstance(overrides, list | tuple) and all(isinstance(text, str) for text in overrides)
    if not (is_texts or isinstance(overrides, Mapping | None)):
        raise UserError(
            "load_config: overrides is a dict such as {'grpo.learning_rate': 1e-6}, "
            "or a list of texts such as ['grpo.learning_rate=1e-6']."
        )


def _drop_the_default_reward(tree: dict[str, Any]) -> None:
    """Have `generate` score its responses only with a reward that the user names."""
    section = tree.setdefault("eval", {})
    if isinstance(section, dict) and isinstance(section.setdefault("env", {}), dict):
        section["env"].setdefault("reward", None)


def _train_what_loaded_models_mark(tree: dict[str, Any], algorithm: str) -> None:
    """Set `lora` or `frozen` for each trained model that was given as an object."""
    holders = [] if algorithm == "eval" else [(tree, "policy", "policy")]
    if algorithm == "ppo" and isinstance(tree.get("ppo"), dict):
        holders.append((tree["ppo"], "critic", "ppo.critic"))
    for parent, name, key in holders:
        section = parent.get(name)
        if isinstance(section, dict) and kind_of(str(section.get("model_name"))) == "model":
            parent[name] = with_trainable_parts(section, resolve(section["model_name"]).value, key)


def validate(algorithm: str, tree: dict[str, Any], expressions: Expressions | None = None) -> RunConfig:
    """Check a plain tree. `expressions` holds the `${...}` that its values came from."""
    expressions = expressions or {}
    try:
        config = RunConfig.model_validate({"policy": {}} | tree, context=algorithm)  # so that a missing key is named
    except ValidationError as error:
        problems = [_explain(each, section_of(algorithm), expressions) for each in error.errors()]
        raise UserError(mask("\n".join(dict.fromkeys(problems)))) from None
    config.protect_secrets(expressions)
    chosen = config.generation.model_fields_set
    is_sampled_once = (
        config.command in ("eval", "generate") and config.eval_parts.responses and config.eval.num_tests_per_prompt == 1
    )
    if is_sampled_once and "temperature" not in chosen:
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
