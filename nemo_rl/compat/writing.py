"""Writing a translation out: a report of the verdicts, and a config of what differs from our defaults."""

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
from nemo_rl.config.masking import add_mask, is_distinctive, masks
from nemo_rl.config.schema import nested
from nemo_rl.errors import UserError


def report(translation: Translation) -> str:
    """Return the verdicts as text, in one section for each kind."""
    recipe = translation.recipe
    values = _as_written(translation.values, translation)
    translated = []
    from_defaults = []
    without_effect = []
    replaced = []
    unsupported = []
    for key in sorted(translation.verdicts, key=translation.spelling):
        verdict = translation.verdicts[key]
        name = translation.spelling(key)
        if verdict.kind == "unsupported":
            suffix = " (accepted)" if translation.is_accepted(key) else ""
            unsupported.append(f"{name}: {verdict.note}{suffix}")
        elif verdict.kind == "replaced":
            replaced.append(f"{name}: {verdict.note}")
        elif key in recipe.given and verdict.kind == "translated":
            translated.append(f"{name} -> {_describe_targets(verdict, values)}")
        elif key in recipe.given:
            without_effect.append(f"{name}: {verdict.note}")
        else:  # a default of the library, which is shown only where it ends up in the config
            written = tuple(target for target in verdict.targets if _is_written(target, key, translation))
            if written:
                from_defaults.append(f"{name} -> {_describe_targets(verdict._replace(targets=written), values)}")

    sections = {
        "Translated": translated,
        f"Written out from the defaults of {_title(translation)}": from_defaults,
        "Without effect on the result here": without_effect,
        "Replaced by an exact path": replaced,
        "Unsupported": unsupported,
    }
    paragraphs = [f"{recipe.path} is a recipe of {_title(translation)} for {translation.algorithm}."]
    if recipe.version_origin:
        paragraphs[0] += f" That version is from {recipe.version_origin}, and --from chooses another."
    for title, lines in sections.items():
        if lines:
            paragraphs.append(f"{title} ({len(lines)}):\n" + "\n".join(f"  {line}" for line in lines))
    return "\n\n".join(paragraphs)


def refuse_problems(translation: Translation) -> None:
    """Raise a `UserError` if a value is missing, or an unsupported key has not been accepted."""
    unsupported = [key for key, verdict in translation.verdicts.items() if verdict.kind == "unsupported"]
    problems = list(translation.missing.values())
    if names := [translation.spelling(key) for key in unsupported if not translation.is_accepted(key)]:
        problems.append(f"unsupported: {', '.join(names)}. To go without, add --accept={shlex.quote(','.join(names))}")
    replaced = [key for key, verdict in translation.verdicts.items() if verdict.kind == "replaced"]
    known = {name for key in unsupported + replaced for name in (key, translation.spelling(key))}
    needless = [name for name in translation.accepted if name not in known]
    if needless and not problems:
        problems.append(f"--accept: {needless[0]} is no unsupported key of this recipe")
    if problems:
        raise UserError("\n".join(problems))


def changed_values(translation: Translation) -> dict[str, Any]:
    """Return the native values that differ from our defaults, in the order of the options."""
    values = {
        key: value
        for key, value in translation.values.items()
        if _differs_from_default(key, value, translation.algorithm)
    }
    order = list(FIELDS)
    return dict(sorted(values.items(), key=lambda pair: order.index(_option_of(pair[0]) or order[-1])))


def config_text(translation: Translation, output: Path | None) -> str:
    """Return the native config as YAML. Its first line is the command that runs it."""
    values = changed_values(translation)
    verdicts = {translation.spelling(key): verdict.kind for key, verdict in translation.verdicts.items()}
    comments = [
        f"nemo-rl {translation.algorithm} --config {shlex.quote(str(output or 'THIS_FILE'))}",
        f"Imported from {translation.recipe.path.name}, a recipe of {_title(translation)}.",
        *(f"Replaced by an exact path: {name}" for name, kind in verdicts.items() if kind == "replaced"),
        *(f"Left out as unsupported: {name}" for name, kind in verdicts.items() if kind == "unsupported"),
    ]
    body = yaml.dump(
        nested(_as_written(values, translation)), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=118
    )
    comments += [f"Set ${name} before the run." for name in dict.fromkeys(re.findall(r"\$\{oc\.env:(\w+)", body))]
    return "".join(f"# {' '.join(comment.splitlines())}\n" for comment in comments) + body


class _Dumper(yaml.SafeDumper):
    """Writes YAML as a person would: long text as a block, short lists on one line, and no aliases."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None
        if "\n" in data:
            style = "|"
        elif re.fullmatch(r"[-+.\d_eE]+", data):  # OmegaConf would read a bare 1e5 as a number
            style = "'"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        has_dicts = any(isinstance(item, dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=not has_dicts)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def _title(translation: Translation) -> str:
    """Return the name of the recipe's library, with its version if that is known."""
    recipe = translation.recipe
    if recipe.version:
        return re.sub(r"[\d.]+$", recipe.version, recipe.table.title)
    return re.sub(r" [\d.]+$", "", recipe.table.title)  # every release that has its keys gives this translation


def _describe_targets(verdict: Verdict, values: dict[str, Any]) -> str:
    shown = [f"{key}={json.dumps(values[key], ensure_ascii=False):.100}" for key in verdict.targets if key in values]
    note = f" ({verdict.note})" if verdict.note else ""
    return (", ".join(shown or verdict.targets) or "what happens here by default") + note


def _is_written(target: str, key: str, translation: Translation) -> bool:
    """Return whether the config holds a native key, and has it from this key of the recipe."""
    is_its_own = target in translation.values and translation.sources[target][0] == key
    return is_its_own and _differs_from_default(target, translation.values[target], translation.algorithm)


def _differs_from_default(key: str, value: Any, algorithm: str) -> bool:
    may_be_greedy = algorithm in ("eval", "generate") and key == "generation.temperature"
    if key not in FIELDS or FIELDS[key].is_required() or may_be_greedy:
        return True
    usual = FIELDS[key].get_default(call_default_factory=True)
    return value != (list(usual) if isinstance(usual, tuple) else usual)


def _option_of(key: str) -> str | None:
    """Return the option that a key is, or that holds it as an entry."""
    return next((option for option in FIELDS if f"{key}.".startswith(f"{option}.")), None)


def with_recipe_keys(line: str, translation: Translation) -> str:
    """Add to a line of a native error the recipe's keys that are behind it."""
    words = set(re.findall(r"[\w.]*\w", line))
    subject = line.partition(":")[0]  # the key or the section that the error is about
    names = []
    for key in translation.values:
        if key in words or (key.startswith(subject) and key.rpartition(".")[2] in words):
            names.append(translation.spelling(translation.sources[key][0]))
    if not names:  # an error about a whole section
        keys = [key for key in changed_values(translation) if key.startswith(f"{subject}.")]
        names = [translation.spelling(translation.sources[key][0]) for key in keys]
    if not names:  # the recipe has not set it, so name the first key that would
        rows = translation.recipe.table.rows.values()
        names = [row.key for row in rows if subject in map(row.placed, row.to.split())][:1]
    if not names:
        return line
    return f"{line} (from {', '.join(dict.fromkeys(names))})"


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
    found = sorted((text for text in expressions if text in value), key=len, reverse=True)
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
