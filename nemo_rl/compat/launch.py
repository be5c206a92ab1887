"""The command in a script that starts training: what it launches, and its overrides."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl.compat.recipe import Missing
from nemo_rl.compat.shell import Command, Script
from nemo_rl.compat.table import SOURCED
from nemo_rl.compat.words import needs
from nemo_rl.errors import UserError

OVERRIDE = re.compile(r"[+~]{0,2}[\w-]+(\.[\w@-]+)+=")
_ANY_KEY = re.compile(r"([+~]{0,2})([\w.@/-]+)(?:=(.*))?", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WORDS = {"null": None, "none": None, "": None, "true": True, "false": False}


class Launch(NamedTuple):
    entry_point: str | None
    flags: dict[str, str]  # of the entry point
    overrides: dict[str, Any]


def read_launch(path: Path, text: str, arguments: Sequence[str], variables: Mapping[str, str]) -> Launch:
    lines = [line.strip().removesuffix("\\") for line in text.splitlines() if not line.lstrip().startswith("#")]
    if OVERRIDE.match(" ".join(lines).lstrip(" '\"")):  # a bare list of overrides
        text = "python -m - \\\n" + "".join(f"{re.sub(r' #.*', '', line)} \\\n" for line in lines)
    script = Script(path, arguments, variables).read(text)
    launches = {tuple(command.words): command for command in script.commands if _launches(command.words)}
    if stray := next((command for command in script.commands if OVERRIDE.match(command.words[0])), None):
        key = stray.words[0].partition("=")[0]
        raise UserError(f"{path}, line {stray.line}: {key} is part of no command. Does the line before lack a `\\`?")
    if not launches and script.exit_line:
        raise UserError(f"{path} exits on line {script.exit_line}, before it launches. Give its arguments after it.")
    if not launches:
        raise UserError(f"{path} launches no training: it has no `python -m MODULE key=value ...`")
    if len(launches) > 1:
        at = ", ".join(dict.fromkeys(str(command.line) for command in launches.values()))
        raise UserError(
            f"{path} may launch {len(launches)} runs (line {at}). Keep one, or choose with --set NAME=VALUE."
        )
    (launch,) = launches.values()
    found = _parse(path, launch, has_all_variables=not script.missing_files)
    return found._replace(overrides=found.overrides | {SOURCED + name: True for name in script.missing_files})


def read_overrides(words: Sequence[str], where: str) -> dict[str, Any]:
    """In Hydra's grammar, in which `+` adds a key and `~` removes one."""
    overrides: dict[str, Any] = {}
    for word in words:
        if needs(word.partition("=")[0]):
            raise missing(word, f"{where}: an argument")
        if not (match := _ANY_KEY.fullmatch(word)) or (match[3] is None and match[1] != "~"):
            raise UserError(f"{where}: {word.partition('=')[0]!r:.80} is not of the form key=value")
        sign, key, text = match.groups()
        overrides.pop(key, None)  # so that it comes after a section's value
        overrides[key] = None if sign == "~" else missing(text, key) if needs(text) else _value(key, text)
    return overrides


def missing(text: str, subject: str) -> Missing:
    origin, variable = needs(text)[0]
    ways = [f"--set {variable}=VALUE"] * variable.isidentifier() + [f"{subject}=VALUE"] * (" " not in subject)
    advice = f"Give it with {' or '.join(ways)}." if ways else "Give the script's arguments after its name."
    return Missing(f"{subject} needs {origin}{'' if origin.startswith('$') else ', and nothing is run'}. {advice}")


def _entry(words: list[str]) -> int | None:
    """The place of the module or file that Python runs."""
    places = (i for i, word in enumerate(words) if (i and words[i - 1] == "-m") or word.endswith(".py"))
    return next((index for index in places if "=" not in words[index] and not words[index].startswith("--")), None)


def _launches(words: list[str]) -> bool:
    if (at := _entry(words)) is None:
        return False
    is_known = re.search(r"main_(ppo|base|dapo|sft)|sft_trainer|run_(grpo|ppo|sft|dpo|rm|distillation)", words[at])
    return bool(is_known or any(map(OVERRIDE.match, words[at:])))


def _parse(path: Path, command: Command, has_all_variables: bool) -> Launch:
    at, flags, rest = _entry(command.words) or 0, dict[str, str](), list[str]()
    words = iter(command.words[at + 1 :])
    for word in words:
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            flags[name] = value if equals else next(words, "") if name.startswith(("--config", "-c")) else ""
        elif not (has_all_variables and re.fullmatch("\1[^\3]*\3", word) and needs(word)[0][0].startswith("$")):
            rest.append(word)  # a variable that is not set adds no argument
    sizes = re.findall(r"--(nnodes|nproc.per.node)[= ](\S+)", " ".join(command.words[:at]))
    rest = [f"torchrun.{name.replace('-', '_')}={value}" for name, value in sizes] + rest
    entry = command.words[at].rpartition("\3")[2]
    return Launch(None if entry == "-" else entry, flags, read_overrides(rest, f"{path}, line {command.line}"))


def _value(key: str, text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _NUMBER.fullmatch(text) and not re.match(r"0\d|.*_(\d{0,2}|\d{4,})$", text):
        return int(text) if re.fullmatch(r"[-+]?[\d_]+", text) else float(text.replace("_", ""))
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].replace(f"\\{text[0]}", text[0])
    if text[0] not in "[{" or text.startswith(("{{", "{%")):
        return text
    try:  # unlike YAML, Hydra needs no space after a colon
        spaced = re.sub(r"""([{,]\s*["']?[\w.-]+["']?):(?![\s/])""", r"\1: ", text) if text[0] == "{" else text
        return OmegaConf.to_container(OmegaConf.create(spaced))
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError):
        raise UserError(f"{key}: its value is no valid list or dictionary") from None
