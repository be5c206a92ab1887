"""What the user gets of a translation: the verdicts, and a config that holds only what differs from our defaults."""

import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from nemo_rl.compat.translation import FIELDS, Translation, Verdict
from nemo_rl.config.credentials import Secrecy, secrecy_of
from nemo_rl.config.expressions import escaped
from nemo_rl.config.files import read_text
from nemo_rl.config.hiding import hide_secrets_around_expressions, was_hidden
from nemo_rl.config.load import validate
from nemo_rl.config.masking import add_mask, is_distinctive, masks
from nemo_rl.config.schema import nested
from nemo_rl.errors import UserError


def report(translation: Translation) -> str:
    recipe, values = translation.recipe, _as_written(translation.values, translation)
    usual = f"Written out from the defaults of {_title(translation)}"
    parts: dict[str, list[str]] = {
        "Translated": [],
        usual: [],
        "Without effect on the result here": [],
        "Unsupported": [],
    }
    for key, verdict in sorted(translation.verdicts.items(), key=lambda pair: translation.spelling(pair[0])):
        name, changed = translation.spelling(key), [t for t in verdict.targets if _is_written(t, key, translation)]
        if verdict.kind == "unsupported":
            parts["Unsupported"].append(f"{name}: {verdict.note}" + " (accepted)" * translation.is_accepted(key))
        elif key in recipe.given and verdict.kind == "translated":
            parts["Translated"].append(f"{name} -> {_targets(verdict, values)}")
        elif key in recipe.given:
            parts["Without effect on the result here"].append(f"{name}: {verdict.note}")
        elif changed:
            own = verdict._replace(targets=tuple(changed))
            parts[usual].append(f"{name} -> {_targets(own, values)}")
    sections = [
        f"{title} ({len(parts[title])}):\n" + "\n".join(f"  {line}" for line in parts[title])
        for title in parts
        if parts[title]
    ]
    return "\n\n".join([f"{recipe.path} is a recipe of {_title(translation)} for {translation.algorithm}.", *sections])


def refuse_problems(translation: Translation) -> None:
    unsupported = [key for key, verdict in translation.verdicts.items() if verdict.kind == "unsupported"]
    problems = list(translation.missing.values())
    if names := [translation.spelling(key) for key in unsupported if not translation.is_accepted(key)]:
        problems.append(f"unsupported: {', '.join(names)}. To go without, add --accept={shlex.quote(','.join(names))}")
    known = {name for key in unsupported for name in (key, translation.spelling(key))}
    if not problems and (idle := [name for name in translation.accepted if name not in known]):
        problems.append(f"--accept: {idle[0]} is no unsupported key of this recipe")
    if problems:
        raise UserError("\n".join(problems))


def config_text(translation: Translation, output: Path | None) -> str:
    values = {key: value for key, value in translation.values.items() if _differs(key, value, translation.algorithm)}
    order = list(FIELDS)
    values = dict(sorted(values.items(), key=lambda pair: order.index(_option_of(pair[0]) or order[-1])))
    try:
        validate(translation.algorithm, nested(values))
    except UserError as error:
        raise UserError("\n".join(_blamed(line, translation) for line in str(error).splitlines())) from None
    accepted = [translation.spelling(key) for key, own in translation.verdicts.items() if own.kind == "unsupported"]
    comments = [
        f"nemo-rl {translation.algorithm} --config {shlex.quote(str(output or 'THIS_FILE'))}",
        f"Imported from {translation.recipe.path.name}, a recipe of {_title(translation)}.",
        *(f"Left out as unsupported: {name}" for name in accepted),
    ]
    body = yaml.dump(
        nested(_as_written(values, translation)), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=118
    )
    comments += [f"Set ${name} before the run." for name in dict.fromkeys(re.findall(r"\$\{oc\.env:(\w+)", body))]
    return "".join(f"# {' '.join(comment.splitlines())}\n" for comment in comments) + body


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """OmegaConf would read a bare 1e5 as a number."""
        style = "|" if "\n" in data else "'" if re.fullmatch(r"[-+.\d_eE]+", data) else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, not any(isinstance(i, dict) for i in data))

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def _title(translation: Translation) -> str:
    recipe = translation.recipe
    return (
        re.sub(r"[\d.]+$", recipe.release, recipe.table.title)
        if recipe.release in recipe.table.releases
        else recipe.table.title
    )


def _targets(verdict: Verdict, values: dict[str, Any]) -> str:
    shown = [f"{key}={json.dumps(values[key], ensure_ascii=False):.100}" for key in verdict.targets if key in values]
    note = f" ({verdict.note})" if verdict.note else ""
    return (", ".join(shown or verdict.targets) or "what happens here by default") + note


def _is_written(target: str, key: str, translation: Translation) -> bool:
    is_its_own = target in translation.values and translation.sources[target][0] == key
    return is_its_own and _differs(target, translation.values[target], translation.algorithm)


def _differs(key: str, value: Any, algorithm: str) -> bool:
    if key not in FIELDS or FIELDS[key].is_required() or (algorithm, key) == ("eval", "generation.temperature"):
        return True
    usual = FIELDS[key].get_default(call_default_factory=True)
    return value != (list(usual) if isinstance(usual, tuple) else usual)


def _option_of(key: str) -> str | None:
    return next((option for option in FIELDS if f"{key}.".startswith(f"{option}.")), None)


def _blamed(line: str, translation: Translation) -> str:
    """A native error, with the recipe's keys that are behind it."""
    words, (start, *_) = set(re.findall(r"[\w.]*\w", line)), line.split(":")
    keys = [k for k in translation.values if k in words or (k.startswith(start) and k.rpartition(".")[2] in words)]
    names = [translation.spelling(translation.sources[key][0]) for key in keys]
    names = (
        names
        or [row.key for row in translation.recipe.table.rows.values() if start in map(row.placed, row.to.split())][:1]
    )
    return line + f" (from {', '.join(dict.fromkeys(names))})" * bool(names)


def _as_written(values: dict[str, Any], translation: Translation) -> dict[str, Any]:
    """Return values as the config holds them, in which `${oc.env:NAME}` stands for what the environment gave."""
    expressions = _variables_used(translation.recipe.path)
    for value, expression in expressions.items():
        add_mask(value, expression)  # the notes and errors quote the recipe's values too
    return _without_secrets(_with_expressions(values, expressions))


def _variables_used(recipe: Path) -> dict[str, str]:
    """Return the expression for each distinctive value that the recipe may have taken from the environment."""
    named = set(re.findall(r"\$\{?(\w+)", read_text(recipe))) if recipe.is_file() else set()
    read_by_omegaconf = set(masks().values())
    expressions = {}
    for name, value in sorted(os.environ.items()):
        expression = f"${{oc.env:{name}}}"
        is_used = name in named or expression in read_by_omegaconf or secrecy_of(name) is Secrecy.CREDENTIAL
        if is_used and is_distinctive(value) and name != "PWD":  # which will be another when the config runs
            expressions[value] = expression
    return expressions


def _with_expressions(value: Any, expressions: dict[str, str]) -> Any:
    """Put each variable's expression in place of its value, and escape any other `${`."""
    if isinstance(value, dict):
        return {key: _with_expressions(item, expressions) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_expressions(item, expressions) for item in value]
    if not isinstance(value, str) or re.fullmatch(r"\$\{oc\.env:\w+\}", value):
        return value
    found = sorted((own for own in expressions if own in value), key=len, reverse=True)
    if not found:
        return escaped(value)
    pieces = re.split(f"({'|'.join(map(re.escape, found))})", value)
    return "".join(expressions.get(piece) or escaped(piece) for piece in pieces)


def _without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    """Have the config read each secret that the recipe writes out from a variable that is named after its key."""

    def from_the_environment(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return {key: from_the_environment(item, f"{path}.{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [from_the_environment(item, f"{path}_{index}") for index, item in enumerate(value)]
        name = re.sub(r"\W", "_", ".".join(path.split(".")[-2:])).upper()
        return f"${{oc.env:{name}}}" if was_hidden(value) else value

    names = {key: key.rpartition(".")[2] if key not in FIELDS else "" for key in values}
    hidden = {key: hide_secrets_around_expressions(value, names[key]) for key, value in values.items()}
    return {key: from_the_environment(value, key) for key, value in hidden.items()}
