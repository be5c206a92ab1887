"""Finding a value among a row's columns."""

import ast
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from nemo_rl.data.files import RawRow
from nemo_rl.errors import UserError

# The first that has a value wins, so vague names and worked solutions come last.
ANSWER_KEYS = (
    "answer",
    "final_answer",
    "expected_answer",
    "ground_truth",
    "reward_model.ground_truth",
    "reward_spec.ground_truth",
    "target",
    "solution",
)
_ABSENT = object()
_LONGEST_LITERAL = 1 << 20  # characters; Python's parser needs a hundred times a text's size
_NUMBER_WITH_COMMAS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")  # such as 1,250
_NUMPY_ARRAY = re.compile(r"array\((\[[^\[\]]*+\]),\s*dtype=\w+\)")
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_SPACED_LIST = re.compile(rf"\[\s*+(?:(?:{_STRING}|-?[\d.]++)\s*+)++\]")


def lookup(row: RawRow, dotted_key: str) -> Any:
    """Return the value of a column that the user named, or raise a `UserError`. A dot reaches into a nested column."""
    value = get(row.values, dotted_key)
    if value is _ABSENT:
        raise UserError(f"{row.location}: there is no column {dotted_key!r}. The row has {list(row.values)}.")
    return value


def find(row: RawRow, key: str | None, usual_keys: Iterable[str]) -> tuple[str, Any]:
    """Return the name and the value of the column `key`, or if that is None, of the first of `usual_keys` with a value.

    A blank value is returned as None. A missing `key` is an error, whereas no usual key at all gives `("", None)`.
    """
    if key is not None:
        value = lookup(row, key)
        return key, None if is_blank(value) else value
    for key in _likely_keys(tuple(row.values), tuple(usual_keys)):
        if not is_blank(value := get(row.values, key)):
            return key, value
    return "", None


def has_column(row: RawRow, key: str | None, usual_keys: Iterable[str]) -> bool:
    """Whether the row has such a column, even a blank one."""
    keys = _likely_keys(tuple(row.values), (key,) if key else tuple(usual_keys))
    return any(get(row.values, name) is not _ABSENT for name in keys)


def find_answer(row: RawRow, key: str | None) -> Any | None:
    """Return the reference answer, or None if the row has none. A solution that ends in `#### 72` gives "72"."""
    _, answer = find(row, key, ANSWER_KEYS)
    if not isinstance(answer, str) or "####" not in answer:
        return answer
    final = answer.rpartition("####")[2].strip()
    if not final or "\n" in final:  # a Markdown heading
        return answer
    if _NUMBER_WITH_COMMAS.fullmatch(final):
        return final.replace(",", "")
    return final


def accepted_answers(row: RawRow) -> list[str]:
    """Return the distinct texts in a column `answers`, any of which is right, as in SQuAD."""
    value = parse_cell(find(row, None, ["answers"])[1])
    if isinstance(value, dict):
        value = get(value, "text")
    items = value if isinstance(value, list) else [value]
    texts = []
    for item in items:
        # Other objects than SQuAD's spans may be a forum's answers, of which some are wrong.
        is_span = isinstance(item, dict) and "answer_start" in item
        text = item.get("text") if is_span else item
        if isinstance(text, str) and not is_blank(text):
            texts.append(text)
    return list(dict.fromkeys(texts))


def parse_cell(value: Any) -> Any:
    """Parse a cell that holds a list or a dict as JSON, Python or NumPy print it. Return any other value as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text[:1] + text[-1:] not in ("[]", "{}", "()"):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > _LONGEST_LITERAL:
        return value
    if _SPACED_LIST.fullmatch(text):  # NumPy writes no commas, and Python would join the strings into one
        text = "[" + ",".join(re.findall(rf"{_STRING}|-?[\d.]+", text)) + "]"
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        parsed = ast.literal_eval(_NUMPY_ARRAY.sub(r"\1", text))
        if isinstance(parsed, list | tuple | dict):
            return list(parsed) if isinstance(parsed, tuple) else parsed
    return value


def top_column(row: RawRow, key: str) -> str:
    """Return the lower-case name of the top-level column that a key refers to: "extra" for `extra.answer`."""
    folded = key.strip().lower()
    return folded if folded in row.folded_names else folded.partition(".")[0]


def where(row: RawRow, key: str) -> str:
    """Return a cell's location, for a message."""
    return f"{row.location}, column {key!r}"


def get(values: Any, key: str) -> Any:
    """Return a dict's value for a key in any letter case, in which a dot reaches into a nested dict.

    If there is none, the result is a sentinel for which `is_blank` is true.
    """
    if not isinstance(values, dict):
        return _ABSENT
    if key in values:
        return values[key]
    folded = key.lower()
    for name in values:
        if name.strip().lower() == folded:
            return values[name]
    head, dot, rest = key.partition(".")
    return get(get(values, head), rest) if dot else _ABSENT


def first_value(values: Any, keys: Iterable[str]) -> Any:
    """Return a dict's first value under any of these keys that is not blank, or None."""
    for key in keys:
        value = get(values, key)
        if not is_blank(value):
            return value
    return None


def is_blank(value: Any) -> bool:
    """Whether a cell is missing, None, NaN or only white space."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value is _ABSENT or (isinstance(value, float) and math.isnan(value))


@lru_cache(maxsize=1024)
def _likely_keys(names: tuple[str, ...], keys: tuple[str, ...]) -> list[str]:
    """Return the keys that name, or reach into, one of these columns. Most rows have the same columns."""
    folded = {name.strip().lower() for name in names}
    return [key for key in keys if key.strip().lower() in folded or key.lower().partition(".")[0] in folded]
