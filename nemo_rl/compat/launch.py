"""Finding the command in a script that starts training, and reading its entry point and its overrides."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl.compat.recipe import Missing
from nemo_rl.compat.table import SOURCED
from nemo_rl.compat.trl import command as trl_command
from nemo_rl.compat.words import after_unknowns, is_unset_variable, unknown, unknown_parts, without_unset_variables
from nemo_rl.errors import UserError

if TYPE_CHECKING:
    from nemo_rl.compat.shell import Command, Exit

OVERRIDE = re.compile(r"[+~]{0,2}[\w-]+(\.[\w@-]+)+=")
_ANY_KEY = re.compile(r"([+~]{0,2})([\w.@/-]+)(?:=(.*))?", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_MAX_REQUIRED_ARGUMENTS = 6
_AN_ARGUMENT = ", an argument of the script"
# Programs that prepare a backend, and then run the module that their first argument names.
_WRAPPERS = ("verl_mlite.launch",)
_KEYWORDS = {"null": None, "none": None, "": None, "true": True, "false": False}


class Launch(NamedTuple):
    """The command that starts training."""

    entry_point: str | None  # the module or file that Python runs
    flags: dict[str, str]  # the entry point's, such as `--config`
    overrides: dict[str, Any]


def read_launch(path: Path, text: str, arguments: Sequence[str], variables: Mapping[str, str]) -> Launch:
    """Return the one command in a script that starts training. The text may also be a bare list of overrides."""
    from nemo_rl.compat.shell import Script  # it loads tree-sitter, which a YAML recipe does not need

    lines = [line.strip().removesuffix("\\") for line in text.splitlines() if not line.lstrip().startswith("#")]
    if OVERRIDE.match(" ".join(lines).lstrip(" '\"")):  # a bare list of overrides, which is made into a command
        text = "python -m - \\\n" + "".join(f"{re.sub(r' #.*', '', line)} \\\n" for line in lines)
    script = Script(path, arguments, variables).read(text)

    # A script that prints its usage and exits lacks arguments. As unknown values, they are asked for by their keys.
    padded = list(arguments)
    while script.exit and len(padded) < _MAX_REQUIRED_ARGUMENTS and not _launches(script.commands):
        padded.append(unknown(f"${len(padded) + 1}{_AN_ARGUMENT}"))
        attempt = Script(path, padded, variables).read(text)
        if _launches(attempt.commands):
            script = attempt

    for command in script.commands:
        if OVERRIDE.match(command.words[0]):
            key = command.words[0].partition("=")[0]
            raise UserError(
                f"{path}, line {command.line}: {key} is part of no command. Does the line before lack a `\\`?"
            )
    launches = _launches(script.commands)
    for command in script.commands:
        if not launches and unknown_parts(command.words[0]) and any(map(OVERRIDE.match, command.words)):
            raise missing(command.words[0], f"{path}, line {command.line}: the command")
    if not launches and script.exit:
        raise UserError(_explain_exit(path, script.exit))
    if not launches:
        raise UserError(f"{path} launches no training: it has no `python -m MODULE key=value ...`")
    if len(launches) > 1:
        numbers = ", ".join(dict.fromkeys(str(command.line) for command in launches))
        raise UserError(
            f"{path} may launch {len(launches)} runs (line {numbers}). Keep one, or choose with --set NAME=VALUE."
        )

    (command,) = launches
    launch = _parse_command(command.words, f"{path}, line {command.line}", has_all_variables=not script.missing_files)
    return launch._replace(overrides=launch.overrides | {SOURCED + name: True for name in script.missing_files})


def read_overrides(words: Sequence[str], where: str) -> dict[str, Any]:
    """Parse `key=value` words in Hydra's grammar, in which `+` adds a key and `~` removes one."""
    overrides: dict[str, Any] = {}
    for word in words:
        name = word.partition("=")[0]
        if unknown_parts(name):
            raise missing(word, f"{where}: an argument")
        match = _ANY_KEY.fullmatch(word)
        if not match or (match[3] is None and match[1] != "~"):
            raise UserError(f"{where}: {name!r:.80} is not of the form key=value")
        sign, key, text = match.groups()
        overrides.pop(key, None)  # a repeated key moves to the end, so that it wins over a section set in between
        if sign == "~":
            overrides[key] = None
        elif unknown_parts(text):
            overrides[key] = missing(text, key)
        else:
            overrides[key] = _parse_value(key, text)
    return overrides


def missing(text: str, subject: str) -> Missing:
    """Return the error for a text with an unknown part. `subject` is the key that it is for, or a phrase."""
    origin, variable = unknown_parts(text)[0]
    ways = []
    if variable.isidentifier():
        ways.append(f"--set {variable}=VALUE")
    if " " not in subject:
        ways.append(f"{subject}=VALUE")
    advice = f"Give it with {' or '.join(ways)}." if ways else "Give the script's arguments after its name."
    if origin.startswith("$"):  # a variable that is not set
        return Missing(f"{subject} needs {origin}. {advice}", without_unset_variables(text))
    return Missing(f"{subject} needs {origin}, and nothing is run. {advice}")


def _explain_exit(path: Path, early: "Exit") -> str:
    """Say what a script needs that exits before it launches."""
    sentences = [f"{path} exits on line {early.line}, before it launches."]
    for name in early.empty_variables:
        sentences.append(f"It needs ${name}: give it with --set {name}=VALUE.")
    if early.message:
        sentences.append(f"It says: {early.message:.300}")
    elif not early.empty_variables:
        sentences.append("Give its arguments after it.")
    return " ".join(sentences)


def _launches(commands: "list[Command]") -> "list[Command]":
    """Return the commands that start training, each once."""
    return list({tuple(command.words): command for command in commands if _starts_training(command.words)}.values())


def _entry_point_index(words: list[str]) -> int | None:
    """Return the position of the module or file that Python runs, if the command has one."""
    for index, word in enumerate(words):
        is_module = index > 0 and words[index - 1] in ("-m", *_WRAPPERS) and word not in _WRAPPERS
        if (is_module or word.endswith(".py")) and "=" not in word and not word.startswith("--"):
            return index
    return None


def _starts_training(words: list[str]) -> bool:
    """Return whether a command runs a known trainer, or any Python program with dotted overrides."""
    if trl_command.find_entry_point(words) is not None:
        return True
    index = _entry_point_index(words)
    if index is None:
        return False
    if re.search(r"main_(ppo|base|dapo|sft)|sft_trainer|run_(grpo|ppo|sft|dpo|rm|distillation)", words[index]):
        return True
    return any(OVERRIDE.match(word) for word in words[index:])


def _parse_command(words: list[str], where: str, has_all_variables: bool) -> Launch:
    """Split a command into its entry point, its flags and its overrides. torchrun's sizes count as overrides."""
    if (index := trl_command.find_entry_point(words)) is not None:
        program, config, settings = trl_command.parse_command(words, index, where)
        return Launch(after_unknowns(program), {"--config": config} if config else {}, read_overrides(settings, where))
    index = _entry_point_index(words) or 0
    sizes = re.findall(r"--(nnodes|nproc.per.node)[= ](\S+)", " ".join(words[:index]))
    overrides = []
    for name, value in sizes:
        is_left_to_the_caller = any(origin.endswith(_AN_ARGUMENT) for origin, _ in unknown_parts(value))
        if name != "nnodes" and is_left_to_the_caller:
            value = "gpu"  # torchrun's own word for one process on each of the machine's GPUs
        overrides.append(f"torchrun.{name.replace('-', '_')}={value}")
    flags: dict[str, str] = {}
    arguments = iter(words[index + 1 :])
    for word in arguments:
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            if not equals and name.startswith(("--config", "-c")):
                value = next(arguments, "")
            flags[name] = value
        elif has_all_variables and is_unset_variable(word):
            continue  # as in a shell, it adds no argument
        else:
            overrides.append(word)
    entry_point = after_unknowns(words[index])
    return Launch(None if entry_point == "-" else entry_point, flags, read_overrides(overrides, where))


def _parse_value(key: str, text: str) -> Any:
    """Return an override's value as Hydra reads it: null, a boolean, a number, a string, a list or a dict."""
    if text.lower() in _KEYWORDS:
        return _KEYWORDS[text.lower()]
    if _NUMBER.fullmatch(text) and not re.match(r"0\d|.*_(\d{0,2}|\d{4,})$", text):  # 007 and 2024_01 are names
        return int(text) if re.fullmatch(r"[-+]?[\d_]+", text) else float(text.replace("_", ""))
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].replace(f"\\{text[0]}", text[0])
    if text[0] not in "[{" or text.startswith(("{{", "{%")):
        return text
    try:  # unlike YAML, Hydra needs no space after a colon
        spaced = re.sub(r"""([{,]\s*["']?[\w.-]+["']?):(?![\s/])""", r"\1: ", text) if "{" in text else text
        return OmegaConf.to_container(OmegaConf.create(spaced))
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError):
        raise UserError(f"{key}: its value is not a valid list or dictionary") from None
