"""Keeping a config's hidden values out of free text: messages, logs and tracebacks.

Any library may repeat a value in an error, so the values of every config that this process loads are noted here.
"""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import lru_cache
from typing import Any, TextIO, cast
from urllib.parse import quote, quote_plus

# Anything shorter turns up by chance, and masking it would garble the text around it.
_SHORTEST = 6
# From this length on, a value is also masked in the middle of a word.
_UNMISTAKABLE = 12
_WORD_OR_NUMBER = re.compile(r"[A-Za-z][a-z]{,11}|[-+]?[\d.]{1,12}([eE][-+]?\d+)?")

_masks: dict[str, str] = {}


def is_distinctive(value: str) -> bool:
    """Whether finding this value in a text means that it came from the config, unlike `1`, `root` or `validation`."""
    return len(value.strip()) >= _SHORTEST and not _WORD_OR_NUMBER.fullmatch(value)


def add_mask(value: str, replacement: str, *, is_credential: bool = False) -> None:
    """Have `mask` replace a value from now on, if it is distinctive, or a credential that is long enough to find."""
    value = value.strip()
    if not (is_distinctive(value) or (is_credential and len(value) >= _SHORTEST)):
        return
    as_bytes = value.encode(errors="replace")
    spellings = {value, repr(value)[1:-1], json.dumps(value)[1:-1], quote(as_bytes, safe=""), quote_plus(as_bytes)}
    # A path is shown in full and without its `:NAME`, and a template with its fields filled in.
    path = re.sub(r"^[.~]/|(?<=\.py):\w+$", "", value).rstrip("/")
    pieces = [piece.strip() for piece in re.split(r"\{\w+\}|%\(\w+\)s", value)]
    spellings.update(filter(is_distinctive, [path, *(piece for piece in pieces if len(piece) >= _UNMISTAKABLE)]))
    for spelling in spellings:
        _masks.setdefault(spelling, replacement)


def masks() -> dict[str, str]:
    """Return the replacement of each value, for `adopt_masks` in another process."""
    return dict(_masks)


def adopt_masks(theirs: Mapping[str, str]) -> None:
    _masks.update(theirs)


def mask(text: str) -> str:
    """Return a text with each hidden value replaced by its `${oc.env:NAME}`, or by `<hidden>`."""
    if not _masks:
        return text
    return _pattern(tuple(_masks)).sub(lambda match: _masks.get(match[0], match[0]), text)


def mask_record(value: Any) -> Any:
    """Mask the text in a row of rollouts. What the model wrote is kept, so that it can be scored again."""
    if isinstance(value, str):
        return mask(value)
    if isinstance(value, list):
        return [mask_record(item) for item in value]
    if isinstance(value, Mapping) and value.get("role") != "assistant":
        return {key: item if key == "response" else mask_record(item) for key, item in value.items()}
    return value


@contextmanager
def masked_errors() -> Iterator[None]:
    """Mask the messages of an error that passes, and of its causes, for a caller who will print the traceback."""
    try:
        yield
    except Exception as error:
        _mask_in_place(error)
        raise


def _mask_in_place(error: BaseException) -> None:
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        current = pending.pop()
        if current is None or id(current) in seen:
            continue
        seen.add(id(current))
        current.args = tuple(mask(part) if isinstance(part, str) else part for part in current.args)
        if isinstance(current, OSError) and isinstance(current.filename, str):
            current.filename = mask(current.filename)
        pending += [current.__cause__, current.__context__]


@contextmanager
def masked_output() -> Iterator[None]:
    """Mask all that Python code in this process prints."""
    stdout = cast(TextIO, _MaskedStream(sys.stdout))
    stderr = cast(TextIO, _MaskedStream(sys.stderr))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


class _MaskedStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(mask(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@lru_cache(maxsize=1)
def _pattern(values: tuple[str, ...]) -> re.Pattern[str]:
    choices = [r"\$\{oc\.env:\w+\}"]  # so that masking a text twice changes nothing more
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _UNMISTAKABLE:
            choices.append(re.escape(value))
        else:
            choices.append(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])")
    return re.compile("|".join(choices))
