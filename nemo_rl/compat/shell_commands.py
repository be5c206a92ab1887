"""What the simplest commands of a shell would answer or print, worked out without running them."""

import operator
import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

_COMPARISONS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}
_NPU_PROBE = re.compile(r"\S*python[\d.]* -c import torch_npu;?|((command -v|which|type) )?npu-smi( info)?")
# The fields of `date` that every platform's strftime writes as it does.
_DATE_FORMAT = re.compile(r"\+((?:[^%]|%[YymdHMSjFTb%])*)")


def probes_for_an_npu(words: list[str]) -> bool:
    """Return whether a command only finds out if the machine has an Ascend NPU. A run here never has one."""
    return bool(_NPU_PROBE.fullmatch(" ".join(words)))


def output_of(words: list[str], folder: str, now: datetime) -> str | None:
    """Return the line that a command prints in this working folder at this time, or None if that is not known."""
    match [word for word in words if word != "--"]:
        case ["pwd"]:
            return folder
        case ["dirname", path]:
            return os.path.dirname(path.rstrip("/")) or ("/" if path.startswith("/") else ".")  # noqa: PTH120
        case ["basename", path]:
            return PurePosixPath(path).name
        case ["basename", path, suffix] if not path.startswith("-"):
            return PurePosixPath(path).name.removesuffix(suffix)
        case ["realpath", path] | ["readlink", "-f", path]:
            return os.path.realpath(Path(folder, path))
        case ["date", "+%s"]:
            return str(int(now.timestamp()))
        case ["date", form] if _DATE_FORMAT.fullmatch(form):
            return now.strftime(form[1:])
        case ["date", "-u", form] if _DATE_FORMAT.fullmatch(form):
            return now.astimezone(UTC).strftime(form[1:])
    return None


def evaluate_test(words: list[str]) -> bool | None:
    """Return the outcome of `[ ... ]` or `[[ ... ]]`, or None for a test that is not understood."""
    for signs, combine in ((("||", "-o"), any), (("&&", "-a"), all)):
        if at := next((index for index, word in enumerate(words) if word in signs), None):
            sides = [evaluate_test(words[:at]), evaluate_test(words[at + 1 :])]
            return None if None in sides else combine(sides)
    match words:
        case ["!", *rest]:
            outcome = evaluate_test(rest)
            return None if outcome is None else not outcome
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case ["-e" | "-f" | "-d", name]:
            return os.path.exists(name)  # noqa: PTH110 (Path raises for a long name)
        case [text, "=" | "==" | "!=" as sign, pattern]:
            matches = fnmatchcase(text, pattern)
            return not matches if sign == "!=" else matches
        case [left, sign, right] if sign in _COMPARISONS:
            with suppress(ValueError):
                return bool(_COMPARISONS[sign](int(left), int(right)))
    return None
