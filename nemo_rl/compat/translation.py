"""Translating a recipe: a verdict on each of its keys, and the native values that they become."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from pydantic.fields import FieldInfo

from nemo_rl.compat.recipe import Missing, NoEffect, Recipe, Replaced, Unsupported, View
from nemo_rl.compat.table import ABSENT, KeyRule, Kind
from nemo_rl.config.run import ALGORITHMS, section_of
from nemo_rl.config.schema import options
from nemo_rl.errors import UserError

FIELDS = dict(options())
# Native keys that have another name in an evaluation.
_EVALUATION_KEYS = {
    "eval.val_generation.num_generations_per_prompt": "eval.num_tests_per_prompt",
    "data.val_max_samples": "eval.max_samples",
    **{f"eval.val_generation.{name}": f"generation.{name}" for name in ("temperature", "top_p", "top_k")},
}
_GENERATION_KEYS = {"eval.num_generations_per_prompt": "eval.num_tests_per_prompt"}  # the same, for `generate`
# The sampling options that change the sampler's distribution, with the values that leave it as it is.
_NEUTRAL_PENALTIES = {"generation.repetition_penalty": 1}
_NEUTRAL_CUT_OFFS = {"generation.top_p": 1, "generation.top_k": None, "generation.min_p": 0}
# What a rule raises when the recipe's value has the wrong type.
_WRONG_TYPE = (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError)
_SWITCHES = ("enabled", "enable")  # the keys that turn their section on
_TRAINING_ONLY = (
    r"checkpoint|policy\.(lora|offload|gradient_|dtensor_cfg|megatron_cfg)|data\.(shuffle|drop_last|dataset_cfg)"
)
_NOT_IN_GENERATION = r"name$|logger\.|profile\.|data\.val_|eval\.env\."
# The native keys that only name a run or save its memory.
_HARMLESS = r"name|logger\.wandb\.project|(ROLE|policy)\.offload\.\w+"


class Verdict(NamedTuple):
    """What became of one key: its kind, the reason or a remark, and the native keys that it set."""

    kind: Kind
    note: str = ""
    targets: tuple[str, ...] = ()


@dataclass
class Translation:
    """The result of translating a recipe.

    Attributes:
        recipe: The recipe.
        algorithm: The native algorithm that it runs, or `generate`.
        accepted: The unsupported keys that the user goes without.
        values: The native values by key.
        sources: For each native key, the recipe's key that set it, and then the others that were read for it.
        verdicts: The verdict on each of the recipe's keys, and on each of the library's defaults.
        missing: The messages about values that could not be known, one for each cause.
    """

    recipe: Recipe
    algorithm: str
    accepted: Sequence[str]
    values: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, list[str]] = field(default_factory=dict)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)

    def spelling(self, key: str) -> str:
        """Return a key as the recipe spells it."""
        return self.recipe.written.get(key, key)

    def is_accepted(self, key: str) -> bool:
        return key in self.accepted or self.spelling(key) in self.accepted


def translate(recipe: Recipe, accepted: Sequence[str] = ()) -> Translation:
    """Translate a recipe's keys, and those of its library's defaults that it leaves alone."""
    view = View(recipe)
    view.algorithm = recipe.table.rules.algorithm(view)
    result = Translation(recipe, view.algorithm, accepted)
    given_rows = {key: None if _is_empty(recipe, key) else recipe.table.row(key) for key in recipe.given}
    rows = _rows_in_order(recipe, given_rows)
    for key, row in rows.items():
        key_view = replace(view, row=row, key=key, read=set())
        _translate_key(result, key_view)
        view.read |= key_view.read - {key}

    for key, row in rows.items():
        if row.part and key not in view.read:
            result.verdicts[key] = Verdict("without effect", "the options that would use it are off")
    for key, given_row in given_rows.items():
        if given_row is None:
            result.verdicts[key] = _verdict_without_a_row(key, view)
    _drop_unused(result)
    _reconcile(result)
    _follow_optimizer_conventions(result, model="policy", updates=section_of(result.algorithm))
    _follow_optimizer_conventions(result, model="ppo.critic", updates="ppo.critic")
    return result


def _rows_in_order(recipe: Recipe, given_rows: dict[str, KeyRule | None]) -> dict[str, KeyRule]:
    """Return the rows to apply by key. A later one wins, so defaults come first, and then the recipe's own keys."""
    table = recipe.table
    rows = {}
    for key, row in table.rows.items():
        has_default = row.default is not ABSENT or key in recipe.inherited
        if has_default and key not in given_rows and row.kind == "translated":
            rows[key] = row
    position = {key: index for index, key in enumerate(table.rows)}
    given = [(key, row) for key, row in given_rows.items() if row]
    return rows | dict(sorted(given, key=lambda pair: position[pair[1].key]))


def _translate_key(result: Translation, view: View) -> None:
    """Apply the row of `view.key`, and turn what its rule raises into a verdict."""
    key = view.key
    try:
        _apply(result, view.row, view)
    except Missing as error:
        cause = re.sub(r"^\S+ |\. Give .*", "", str(error))  # the message without its key and its advice
        result.missing.setdefault(cause, str(error))
    except NoEffect as error:
        result.verdicts[key] = Verdict("without effect", str(error))
    except Replaced as error:
        _set_values(result, error.instead, None, view)
        result.verdicts[key] = Verdict("replaced", str(error))
    except Unsupported as error:
        _set_values(result, error.instead, None, view)
        result.verdicts[key] = Verdict("unsupported", str(error))
    except _WRONG_TYPE as error:
        recipe = result.recipe
        names = [result.spelling(name) for name in sorted(view.read) if name in recipe.given]
        raise UserError(f"{recipe.path}: {', '.join(names) or key}: a value is not valid here ({error})") from error


def _reconcile(result: Translation) -> None:
    """Settle what depends on several native values at once."""
    values = result.values
    if values.get("ppo.critic.model_name") == values.get("policy.model_name"):
        values.pop("ppo.critic.model_name", None)  # so that one override changes the model of both

    staleness_key = f"{result.algorithm}.max_staleness"
    level_key = f"{result.algorithm}.importance_sampling.level"
    if values.get(staleness_key):  # here an asynchronous run has importance sampling by default
        values.setdefault(level_key, "none")
        result.sources.setdefault(level_key, result.sources[staleness_key])

    settings = (values.get(f"{result.algorithm}.loss.anchor"), values.get(level_key))
    uses_sampler_logprobs = any(setting in ("sampler", "token", "sequence") for setting in settings)
    if not uses_sampler_logprobs:
        return
    unreplayed: dict[str, Any] = dict(_NEUTRAL_PENALTIES)
    if values.get("generation.backend") == "sglang" or values.get("generation.urls"):  # they report no kept tokens
        unreplayed |= _NEUTRAL_CUT_OFFS
    for target, neutral in unreplayed.items():
        if values.get(target, neutral) != neutral:
            del values[target]
            reason = "the loss compares the sampler's log-probs with the trainer's, which are of the whole distribution"
            result.verdicts[result.sources[target][0]] = Verdict("unsupported", reason)


def _follow_optimizer_conventions(result: Translation, model: str, updates: str) -> None:
    """Set what no recipe has a key for. `model` and `updates` are the native sections of one trained model."""
    values = result.values
    # The schedulers of torch, transformers and Megatron all give the first step the warm-up's starting rate.
    for length in (f"{updates}.warmup_steps", f"{updates}.warmup_ratio"):
        if values.get(length):
            _set_implied(result, f"{updates}.warmup_counts_from_zero", True, implied_by=length)

    megatron = f"{model}.megatron_cfg.enabled"
    if values.get(megatron) and values.get(f"{updates}.weight_decay") != 0:
        _set_implied(result, f"{updates}.decay_norms_and_biases", False, implied_by=megatron)


def _set_implied(result: Translation, target: str, value: Any, implied_by: str) -> None:
    """Set a native key unless a rule has, and report it with the recipe's key that set the native `implied_by`."""
    if target in result.values:
        return
    result.values[target] = value
    result.sources[target] = result.sources[implied_by]
    key = result.sources[target][0]
    verdict = result.verdicts[key]
    result.verdicts[key] = verdict._replace(targets=(*verdict.targets, target))


def _apply(result: Translation, row: KeyRule, view: View) -> None:
    """Set the native values of a translated key. Raise `NoEffect`, `Replaced` or `Unsupported` for any other."""
    _check_conditions(row.when, view)
    if row.kind in ("replaced", "unsupported"):
        _check_feature(view.key, view)
    if row.kind == "without effect":
        raise NoEffect(row.note)
    if row.part:
        targets = [_native_key(target, row, view) for target in row.to.split()]
        result.verdicts[view.key] = Verdict("translated", row.note, tuple(targets))
        return
    value = _value_of(row, view)
    if row.kind in ("replaced", "unsupported"):
        if value in (None, {}, [], row.default) or (row.default is ABSENT and not value):
            raise NoEffect("its value asks for nothing")
        raise Replaced(row.note) if row.kind == "replaced" else Unsupported(row.note)
    native = _translate_value(row, value, view)
    result.verdicts[view.key] = Verdict("translated", row.note, _set_values(result, native, value, view))


def _value_of(row: KeyRule, view: View) -> Any:
    """Return the value of a row's key. Where it does no harm, a variable that is not set is empty, as in a shell."""
    try:
        return view[view.key]
    except Missing as error:
        if error.in_a_shell is None or not re.fullmatch(_HARMLESS, row.to):
            raise
        if not error.in_a_shell:
            raise NoEffect("its variable is not set, so it is empty, as in a shell") from None
        return error.in_a_shell


def _set_values(result: Translation, native: dict[str, Any], given: Any, view: View) -> tuple[str, ...]:
    """Store the native values that the recipe's value `given` has become, and return their keys."""
    values = {_native_key(target, view.row, view): value for target, value in native.items()}
    says_nothing = given is None or given in view.row.none or given == {}
    for target, value in values.items():
        if value is None:
            option = FIELDS.get(target)
            if not (option and _takes_null(option)):
                continue
            if says_nothing and result.values.get(target) is not None:  # it must not undo what another key has set
                continue
        result.values[target] = value
        result.sources[target] = [view.key, *sorted(view.read - {view.key})]
    return tuple(values)


def _translate_value(row: KeyRule, value: Any, view: View) -> dict[str, Any]:
    """Return the native keys and values for a recipe's value, by the row's rule, its `values` or its `to`."""
    if value == {} or (value in row.none and not isinstance(value, bool)):
        value = None
    if row.rule and (value is not None or row.always):
        value = view.recipe.table.rule(row.rule)(value, view)
    elif row.values is not None and (value is not None or None in row.values):
        if isinstance(value, list | dict) or value not in row.values:
            choices = ", ".join(str(choice) for choice in row.values if choice is not None)
            raise Unsupported(f"{value!r:.60} is none of {choices}")
        value = row.values[value]
    if isinstance(value, dict):
        return value
    target = row.to.partition(" ")[0]
    if not target:
        return {}
    if target.endswith("*"):  # it takes the text that the `*` of the row's key has matched
        target = target.removesuffix("*") + view.key[len(row.key) - 1 :]
    return {target: value}


def _check_conditions(conditions: Any, view: View) -> None:
    """Raise `NoEffect` unless all of a row's `when` holds."""
    for condition in conditions:
        if isinstance(condition, list):
            _check_conditions(condition, view)
        elif isinstance(condition, dict):
            key, allowed = next(iter(condition.items()))
            if key == "ALGO":
                if view.algorithm not in allowed:
                    raise NoEffect(f"this run is {view.algorithm}")
            elif view[key] not in allowed:
                raise NoEffect(f"{_as_spelled(key, view)} is {view[key]}")
        else:
            key = condition.lstrip("!")
            must_be_on = not condition.startswith("!")
            if bool(view[key]) != must_be_on:
                shown = "set" if isinstance(view[key], str) else view[key]
                raise NoEffect(f"{_as_spelled(key, view)} is {shown}")


def _check_feature(key: str, view: View) -> None:
    """Raise `NoEffect` if a key belongs to a feature that is off, by the table or by the switch of a section above."""
    recipe = view.recipe
    conditions = [when for keys, when in recipe.table.features.items() if fnmatchcase(key, keys)]
    _check_conditions(conditions, view)
    if [] in conditions:
        return
    parts = key.split(".")
    for depth in range(1, len(parts)):
        for name in _SWITCHES:
            switch = ".".join([*parts[:depth], name])
            if switch != key and recipe.given.get(switch, view.default(switch)) is False:
                raise NoEffect(f"{_as_spelled(switch, view)} is False")


def _as_spelled(key: str, view: View) -> str:
    full_key = view.full(key)
    return view.recipe.written.get(full_key, full_key)


def _native_key(target: str, row: KeyRule, view: View) -> str:
    """Return a table's native key with ROLE, UPDATE, ALGO and ENGINE filled in."""
    target = re.sub("^ALGO", section_of(view.algorithm), row.placed(target))
    if target.startswith("ENGINE"):
        target = target.replace("ENGINE", f"generation.{view.recipe.table.rules.engine(view)}_cfg", 1)
    renamed = {"eval": _EVALUATION_KEYS, "generate": _GENERATION_KEYS}.get(view.algorithm, {})
    return renamed.get(target, target)


def _is_empty(recipe: Recipe, key: str) -> bool:
    """Return whether a key is a section with nothing in it."""
    rows = recipe.table.rows
    return recipe.given[key] in (None, {}) and key not in rows and any(other.startswith(f"{key}.") for other in rows)


def _verdict_without_a_row(key: str, view: View) -> Verdict:
    """Judge a key that the table does not know, such as one of a later release."""
    recipe = view.recipe
    if _is_empty(recipe, key):
        return Verdict("without effect", "it is empty")
    try:
        _check_feature(key, view)
    except NoEffect as error:
        return Verdict("without effect", str(error))
    except Missing:  # the switch's own key asks for its value
        pass
    # A key that the recipe itself turns off may be of something that is on by default, there and here.
    value = recipe.given[key]
    is_off = value is None or value is False or value in ({}, [], "none")
    is_the_default = key in recipe.own_defaults and recipe.own_defaults[key] == value
    if is_off and is_the_default and not recipe.table.nearest(key):  # a slip of the pen is never passed over
        return Verdict("without effect", "the key is unknown, and off by the library's default")
    return Verdict("unsupported", recipe.table.unknown(key))


def _drop_unused(result: Translation) -> None:
    """Drop the native values that this run does not use. A key that set only such values is without effect."""
    values = dict(result.values)
    for key, verdict in result.verdicts.items():
        reasons = [
            _why_unused(target, values, result) or _why_replaced(target, key, result) for target in verdict.targets
        ]
        if reasons and all(reasons):
            result.verdicts[key] = Verdict("without effect", str(reasons[0]))
    result.values = {key: value for key, value in values.items() if not _why_unused(key, values, result)}


def _why_replaced(target: str, key: str, result: Translation) -> str | None:
    """Return the reason if another of the recipe's keys has set this native key to something else."""
    sources = result.sources.get(target, [key])
    given = result.recipe.given
    row = result.recipe.table.row(key)
    if key in sources or (row and row.part):
        return None
    if given.get(key) in (None, given.get(sources[0]), result.values[target]):  # the two agree
        return None
    return f"{result.spelling(sources[0])} takes its place"


def _why_unused(key: str, values: dict[str, Any], result: Translation) -> str | None:
    """Return the reason if this run does not use a native key."""
    algorithm = result.algorithm
    section = key.partition(".")[0]
    is_of_another_algorithm = section in ALGORITHMS and (section != section_of(algorithm) or not _is_an_option(key))
    unread = {"eval": _TRAINING_ONLY, "generate": f"{_TRAINING_ONLY}|{_NOT_IN_GENERATION}"}.get(algorithm)
    if is_of_another_algorithm or (unread and re.match(unread, key)):
        if section == "ppo":
            return f"this run is {algorithm}, which has no critic"
        return f"this run is {algorithm}"

    lora = re.match(r"(.*\.lora)\.(?!rank|init_from)", key)
    if lora and not (values.get(f"{lora[1]}.rank") or values.get(f"{lora[1]}.init_from")):
        return "LoRA is off"

    tracker = re.match(r"(logger\.\w+)\.(?!enabled)", key)
    if tracker and not values.get(f"{tracker[1]}.enabled"):
        return "the tracker is off"

    backend = re.match(r"(.*)\.(dtensor|megatron)_cfg\.(?!enabled)", key)
    if backend:
        uses_megatron = values.get(f"{backend[1]}.megatron_cfg.enabled")
        if uses_megatron and backend[2] == "dtensor":
            return "the backend is Megatron"
        if not uses_megatron and backend[2] == "megatron":
            return "the backend is not Megatron"

    engine = re.match(r"generation\.(vllm|sglang)_cfg", key)
    used_engine = "sglang" if values.get("generation.backend") == "sglang" else "vllm"
    if engine and engine[1] != used_engine:
        return "the run uses another engine"
    return None


def _is_an_option(key: str) -> bool:
    """Return whether a key is a native option, a section of options, or an entry in an option's dict."""
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in FIELDS)


def _takes_null(option: FieldInfo) -> bool:
    return type(None) in getattr(option.annotation, "__args__", ())
