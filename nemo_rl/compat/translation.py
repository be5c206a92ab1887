"""A verdict on each of a recipe's keys, and the native values that they come to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pydantic.fields import FieldInfo

from nemo_rl.compat.recipe import Missing, NoEffect, Recipe, Unsupported, View
from nemo_rl.compat.table import ABSENT, Kind, Row
from nemo_rl.config.run import ALGORITHMS
from nemo_rl.config.schema import options
from nemo_rl.errors import UserError

FIELDS = dict(options())
_IN_EVALUATION = {
    "eval.val_generation.num_generations_per_prompt": "eval.num_tests_per_prompt",
    "data.val_max_samples": "eval.max_samples",
    **{f"eval.val_generation.{name}": f"generation.{name}" for name in ("temperature", "top_p", "top_k")},
}
_RESHAPING = {
    "generation.top_p": 1,
    "generation.top_k": None,
    "generation.min_p": 0,
    "generation.repetition_penalty": 1,
}
_WRONG_TYPE = (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError)  # met by a rule
_OF_TRAINING = (
    r"checkpoint|policy\.(lora|offload|gradient_|dtensor_cfg|megatron_cfg)|data\.(shuffle|drop_last|dataset_cfg)"
)


class Verdict(NamedTuple):
    kind: Kind
    note: str = ""
    targets: tuple[str, ...] = ()


@dataclass
class Translation:
    recipe: Recipe
    algorithm: str
    accepted: Sequence[str]
    values: dict[str, Any] = field(default_factory=dict)  # by native key
    sources: dict[str, list[str]] = field(default_factory=dict)  # each one's key, and the others that went into it
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # also on the defaults that gave a value
    missing: dict[str, str] = field(default_factory=dict)  # one message for each cause

    def spelling(self, key: str) -> str:
        return self.recipe.written.get(key, key)

    def is_accepted(self, key: str) -> bool:
        return bool({key, self.spelling(key)} & set(self.accepted))


def translate(recipe: Recipe, accepted: Sequence[str] = ()) -> Translation:
    table, view = recipe.table, View(recipe)
    result = Translation(recipe, table.rules.algorithm(view), accepted)
    view.algorithm, order = result.algorithm, {key: index for index, key in enumerate(table.rows)}
    rows = {key: None if _is_empty(recipe, key) else table.row(key) for key in recipe.given}
    usual = [key for key, row in table.rows.items() if row.default is not ABSENT or key in recipe.inherited]
    known = {key: table.rows[key] for key in usual if key not in rows and table.rows[key].kind == "translated"}
    known |= dict(sorted(((key, row) for key, row in rows.items() if row), key=lambda pair: order[pair[1].key]))
    for key, row in known.items():
        own = replace(view, row=row, key=key, read=set())
        try:
            _apply(result, row, own)
        except Missing as error:
            result.missing.setdefault(re.sub(r"^\S+ |\. Give .*", "", str(error)), str(error))
        except NoEffect as error:
            result.verdicts[key] = Verdict("without effect", str(error))
        except Unsupported as error:
            _put(result, error.instead, None, own)
            result.verdicts[key] = Verdict("unsupported", str(error))
        except _WRONG_TYPE as error:
            names = [result.spelling(name) for name in sorted(own.read) if name in recipe.given]
            raise UserError(f"{recipe.path}: {', '.join(names) or key}: a value is not valid here ({error})") from error
        view.read |= own.read - {key}
    for key in (key for key, row in known.items() if row.part and key not in view.read):
        result.verdicts[key] = Verdict("without effect", "the options that would use it are off")
    result.verdicts |= {key: _unknown(recipe, key) for key, row in rows.items() if not row}
    _drop_the_idle(result)
    _reconcile(result)
    return result


def _reconcile(result: Translation) -> None:
    """What depends on several native values at once."""
    if result.values.get("ppo.critic.model_name") == result.values.get("policy.model_name"):
        result.values.pop("ppo.critic.model_name", None)  # so that another model takes one override
    if result.values.get(f"{result.algorithm}.max_staleness"):  # we would correct for the sampler unasked
        result.values.setdefault(key := f"{result.algorithm}.importance_sampling.level", "none")
        result.sources.setdefault(key, result.sources[f"{result.algorithm}.max_staleness"])
    own = [result.values.get(f"{result.algorithm}.{key}") for key in ("loss.anchor", "importance_sampling.level")]
    for target, plain in _RESHAPING.items() if {"sampler", "token", "sequence"} & set(map(str, own)) else ():
        if result.values.get(target, plain) != plain:
            del result.values[target]
            reason = "the loss compares the sampler's log-probs with the trainer's, which are of the whole distribution"
            result.verdicts[result.sources[target][0]] = Verdict("unsupported", reason)


def _apply(result: Translation, row: Row, view: View) -> None:
    _require(row.when, view)
    if row.kind == "without effect":
        raise NoEffect(row.note)
    if row.part:
        targets = [_native(target, row, view) for target in row.to.split()]
        result.verdicts[view.key] = Verdict("translated", row.note, tuple(targets))
        return
    value = view[view.key]
    if row.kind == "unsupported":
        if value in (None, {}, [], row.default) or (row.default is ABSENT and not value):
            raise NoEffect("its value asks for nothing")
        raise Unsupported(row.note)
    result.verdicts[view.key] = Verdict("translated", row.note, _put(result, _values(row, value, view), value, view))


def _put(result: Translation, ours: dict[str, Any], value: Any, view: View) -> tuple[str, ...]:
    """Returns the native keys that the recipe's `value` has come to."""
    row = view.row
    values = {_native(target, row, view): own for target, own in ours.items()}
    for target, own in values.items():
        option = FIELDS.get(target)
        is_silent = value is None or value in row.none or value == {}  # which does not undo what another key has said
        is_unusable = not (option and _takes_null(option))
        if own is None and (is_unusable or (is_silent and result.values.get(target) is not None)):
            continue
        result.values[target], result.sources[target] = own, [view.key, *sorted(view.read - {view.key})]
    return tuple(values)


def _values(row: Row, value: Any, view: View) -> dict[str, Any]:
    value = None if value == {} or (value in row.none and not isinstance(value, bool)) else value
    if row.rule and (value is not None or row.always):
        value = view.recipe.table.rule(row.rule)(value, view)
    elif row.values is not None and (value is not None or None in row.values):
        if isinstance(value, list | dict) or value not in row.values:
            raise Unsupported(f"{value!r:.60} is none of {', '.join(str(v) for v in row.values if v is not None)}")
        value = row.values[value]
    if isinstance(value, dict):
        return value
    target = row.to.partition(" ")[0]
    if not target:
        return {}
    return {target.removesuffix("*") + view.key[len(row.key) - 1 :] if target.endswith("*") else target: value}


def _require(conditions: Any, view: View) -> None:
    for condition in conditions:
        if isinstance(condition, list):
            _require(condition, view)
            continue
        key, allowed = next(iter(condition.items())) if isinstance(condition, dict) else (condition.lstrip("!"), None)
        if key == "ALGO":
            if view.algorithm not in (allowed or ()):
                raise NoEffect(f"this run is {view.algorithm}")
        elif not (view[key] in allowed if allowed else bool(view[key]) != condition.startswith("!")):
            shown = "set" if isinstance(view[key], str) and not allowed else view[key]
            raise NoEffect(f"{view.recipe.written.get(view.full(key), view.full(key))} is {shown}")


def _native(target: str, row: Row, view: View) -> str:
    target = re.sub("^ALGO", view.algorithm, row.placed(target))
    if target.startswith("ENGINE"):
        target = target.replace("ENGINE", f"generation.{view.recipe.table.rules.engine(view)}_cfg", 1)
    return _IN_EVALUATION.get(target, target) if view.algorithm == "eval" else target


def _is_empty(recipe: Recipe, key: str) -> bool:
    """Whether it is a section with nothing in it."""
    rows = recipe.table.rows
    return recipe.given[key] in (None, {}) and key not in rows and any(other.startswith(f"{key}.") for other in rows)


def _unknown(recipe: Recipe, key: str) -> Verdict:
    if _is_empty(recipe, key):
        return Verdict("without effect", "it is empty")
    return Verdict("unsupported", recipe.table.unknown(key))


def _drop_the_idle(result: Translation) -> None:
    """Values that this run has no use for, and the verdicts that they lead to."""
    values = dict(result.values)
    for key, verdict in result.verdicts.items():
        reasons = [
            _why_idle(target, values, result) or _why_replaced(target, key, result) for target in verdict.targets
        ]
        if reasons and all(reasons):
            result.verdicts[key] = Verdict("without effect", str(reasons[0]))
    result.values = {key: value for key, value in values.items() if not _why_idle(key, values, result)}


def _why_replaced(target: str, key: str, result: Translation) -> str | None:
    sources, given = result.sources.get(target, [key]), result.recipe.given
    row = result.recipe.table.row(key)
    if key in sources or (row and row.part) or given.get(key) in (None, given.get(sources[0]), result.values[target]):
        return None
    return f"{result.spelling(sources[0])} takes its place"


def _why_idle(key: str, values: dict[str, Any], result: Translation) -> str | None:
    section, algorithm = key.partition(".")[0], result.algorithm
    is_foreign = section in ALGORITHMS and (section != algorithm or not _is_an_option(key))
    if is_foreign or (algorithm == "eval" and re.match(_OF_TRAINING, key)):
        return f"this run is {algorithm}" + ", which has no critic" * (section == "ppo")
    if (match := re.match(r"(.*\.lora)\.(?!rank)", key)) and not values.get(f"{match[1]}.rank"):
        return "LoRA is off"
    if (match := re.match(r"(logger\.\w+)\.(?!enabled)", key)) and not values.get(f"{match[1]}.enabled"):
        return "the tracker is off"
    if match := re.match(r"(.*)\.(dtensor|megatron)_cfg\.(?!enabled)", key):
        is_megatron = bool(values.get(f"{match[1]}.megatron_cfg.enabled"))
        if is_megatron != (match[2] == "megatron"):
            return f"the backend is {'not ' * (not is_megatron)}Megatron"
    engine = "sglang" if values.get("generation.backend") == "sglang" else "vllm"
    if (match := re.match(r"generation\.(vllm|sglang)_cfg", key)) and match[1] != engine:
        return "the engine is another"
    return None


def _is_an_option(key: str) -> bool:
    """Or a section of them, or an entry in one."""
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in FIELDS)


def _takes_null(option: FieldInfo) -> bool:
    return type(None) in getattr(option.annotation, "__args__", ())
