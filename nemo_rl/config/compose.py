"""From YAML files and overrides to one plain tree."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from nemo_rl.config.credentials import Secrecy, secrecy_of
from nemo_rl.config.expressions import Expressions, find_expressions
from nemo_rl.config.files import read_layers, refuse_explosions
from nemo_rl.config.run import ALGORITHMS
from nemo_rl.config.schema import flatten, options
from nemo_rl.errors import UserError

SPELLINGS = {
    "ppo.critic.learning_rate": "ppo.value_learning_rate",
    "policy.megatron_cfg.optimizer.lr": "{algorithm}.learning_rate",
    "policy.megatron_cfg.optimizer.weight_decay": "{algorithm}.weight_decay",
    "policy.megatron_cfg.scheduler.type": "{algorithm}.lr_schedule",
    "policy.megatron_cfg.scheduler.warmup_steps": "{algorithm}.warmup_steps",
    "policy.megatron_cfg.scheduler.total_steps": "{algorithm}.lr_total_steps",
    **{f"{name}.env.reward_scale": f"{name}.shaping.scale" for name in ("grpo", "ppo", "distill")},
    **{f"{name}.env.max_episode_length": f"{name}.env.max_turns" for name in ("grpo", "ppo", "distill", "eval")},
}


def compose(algorithm: str, path: Path | None, overrides: Sequence[str]) -> dict[str, Any]:
    """Merge a file's `defaults:` chain, the file and the overrides, in that order, and resolve `${...}`."""
    tree, _ = compose_with_expressions(algorithm, path, overrides)
    return tree


def compose_with_expressions(
    algorithm: str, path: Path | None, overrides: Sequence[str] | dict[str, Any]
) -> tuple[dict[str, Any], Expressions]:
    """Return the composed tree, and the `${...}` that its values came from.

    The overrides are `key=value` texts, or nested sections of plain values.
    """
    try:
        merged = OmegaConf.create()
        layers = read_layers(path) if path else []
        layers.append(
            ("the overrides", OmegaConf.create(overrides) if isinstance(overrides, dict) else _parse(overrides))
        )
        for origin, layer in layers:
            _drop_empty_headings(layer)
            _respell_precision(layer, algorithm, origin, OmegaConf.select(merged, "policy.precision"))
            _respell(layer, "sft" if algorithm == "eval" else algorithm, origin)
            if algorithm == "eval":
                _respell_model(layer, origin)
            try:
                merged.merge_with(layer)
            except TypeError as error:  # OmegaConf's way to refuse a list in place of a mapping, or the reverse
                key = getattr(error, "full_key", None) or "a key"
                raise UserError(
                    f"in {origin}, {key} has a list where an earlier file has keys, or the reverse"
                ) from error
        refuse_explosions(flatten(OmegaConf.to_container(merged)))  # type: ignore[arg-type]
        tree: Any = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
        return tree, find_expressions(merged)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or path or 'overrides'}: {_reason(error)}") from error


def _reason(error: OmegaConfBaseException) -> str:
    """Return why a value could not be resolved, without quoting what may be part of a secret."""
    reason = str(error).splitlines()[0]
    if unset := re.search(r"Environment variable '(\w+)' not found", reason):
        return f"the environment variable {unset[1]} is not set"
    is_secret = any(secrecy_of(name) is not Secrecy.PUBLIC for name in str(error.full_key).split("."))
    if is_secret or isinstance(error, GrammarParseError) or "GrammarParseError" in reason:
        return "its `${...}` is mistyped, or what it reads cannot be decoded. Write `\\${` for those two characters."
    return reason


def _parse(overrides: Sequence[str]) -> DictConfig:
    layer = OmegaConf.create()
    for override in overrides:
        key, equals, value = override.partition("=")
        if not (key and equals):
            shown = re.sub(r"(?s)[:\s].*", " ...", override)  # `api_key: VALUE` is a likely slip
            raise UserError(f"{shown!r} is not of the form key=value; a config file is given with --config")
        try:
            if _is_plain_text(key, value):
                OmegaConf.update(layer, key, value)
            else:
                layer.merge_with_dotlist([override])
        except (yaml.YAMLError, ValueError) as error:
            raise UserError(f"{key}: the value is not valid YAML; put text in quotes, as in {key}='\"...\"'") from error
    return layer


def _is_plain_text(key: str, value: str) -> bool:
    """Whether to take an override as typed. YAML would cut text at ` #`, and read `010` or `12:30` as a number."""
    field = dict(options()).get(key)
    kinds = _kinds(field and field.annotation)
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    is_list = list in kinds and value.startswith("[")
    return str in kinds and value not in ("", "null") and not (is_quoted or is_list)


def _kinds(annotation: Any) -> set[Any]:
    """The plain types in a union."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (None, list, dict, tuple):
        return {origin or annotation}
    return set().union(*map(_kinds, parts[:1] if origin is Annotated else parts))


def _drop_empty_headings(node: DictConfig, prefix: str = "") -> None:
    """A heading with nothing under it is null in YAML, and must not wipe out what it inherits."""
    for name, value in list(node.items_ex(resolve=False)):
        section = f"{prefix}{name!s}."
        if any(key.startswith(section) for key, _ in options()):
            if value is None:
                del node[name]
            elif isinstance(value, DictConfig):
                _drop_empty_headings(value, section)


def _respell(layer: DictConfig, algorithm: str, origin: str) -> None:
    written = flatten(OmegaConf.to_container(layer))  # type: ignore[arg-type]
    for other, pattern in SPELLINGS.items():
        if other in written:
            key = pattern.format(algorithm=algorithm)
            if written.get(key, written[other]) != written[other]:
                raise UserError(f"in {origin}, {other} and {key} are one option, and have different values")
            section, _, name = other.rpartition(".")
            del OmegaConf.select(layer, section)[name]
            if not OmegaConf.select(layer, section):  # which may be no section of ours
                parent, _, name = section.rpartition(".")
                del OmegaConf.select(layer, parent)[name]
            OmegaConf.update(layer, key, written[other])


def _respell_model(layer: DictConfig, origin: str) -> None:
    written = flatten(OmegaConf.to_container(layer))  # type: ignore[arg-type]
    if (name := written.get("generation.model_name")) not in (None, "${policy.model_name}"):
        if written.get("policy.model_name", name) not in (name, "${generation.model_name}"):
            raise UserError(f"in {origin}, generation.model_name and policy.model_name are one option, and differ")
        OmegaConf.update(layer, "policy.model_name", name)
        layer.generation.model_name = "${policy.model_name}"


def _respell_precision(layer: DictConfig, algorithm: str, origin: str, earlier: str | None) -> None:
    """Turn one layer's `mixed_precision` keys into `policy.precision`, so that a later layer wins in any spelling."""
    for section in ("policy", *ALGORITHMS):
        if not isinstance(node := layer.get(section), DictConfig) or "mixed_precision" not in node:
            continue
        key = f"{section}.mixed_precision"
        try:
            mixed = TypeAdapter(bool).validate_python(node.pop("mixed_precision"))
        except ValidationError as error:
            raise UserError(f"{key}: must be true or false") from error
        if section not in ("policy", algorithm):
            continue
        precision = OmegaConf.select(layer, "policy.precision")
        if precision is None:
            half = "fp16" if earlier == "fp16" else "bf16"
            OmegaConf.update(layer, "policy.precision", half if mixed else "fp32")
        elif mixed == (precision == "fp32"):
            raise UserError(f"in {origin}, {key}={str(mixed).lower()} contradicts policy.precision={precision}")
