"""Finding a value among a row's columns."""

import math
import re
from collections.abc import Iterable
from typing import Any

from nemo_rl.data.files import Row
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


def lookup(row: Row, dotted_key: str) -> Any:
    """The value of a column that the user named. A dot reaches into a nested column."""
    value = _in_row(row, dotted_key)
    if value is _ABSENT:
        raise UserError(f"{row.location}: there is no column {dotted_key!r}. The row has {list(row.values)}.")
    return value


def find(row: Row, key: str | None, usual_keys: Iterable[str]) -> tuple[str, Any]:
    """The named column, or else the first usual one that has a value: its name, and its value or None."""
    if key is not None:
        value = lookup(row, key)
        return key, None if is_blank(value) else value
    for key in usual_keys:
        if (value := _in_row(row, key)) is not _ABSENT and not is_blank(value):
            return key, value
    return "", None


def has_column(row: Row, key: str | None, usual_keys: Iterable[str]) -> bool:
    """Whether the row has such a column, even a blank one."""
    return any(_in_row(row, name) is not _ABSENT for name in ([key] if key else usual_keys))


def find_answer(row: Row, key: str | None) -> Any | None:
    """The reference answer, or None if the row has none. A worked solution that ends in `#### 72` gives "72"."""
    _, answer = find(row, key, ANSWER_KEYS)
    if not isinstance(answer, str) or "####" not in answer:
        return answer
    final = answer.rpartition("####")[2].strip()
    if not final or "\n" in final:  # a Markdown heading
        return answer
    return final.replace(",", "") if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", final) else final


def get(values: Any, key: str) -> Any:
    """An object's value by its key in any letter case. What is not there is blank."""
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


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value is _ABSENT or (isinstance(value, float) and math.isnan(value))


def _in_row(row: Row, key: str) -> Any:
    is_surely_absent = "." not in key and key.strip().lower() not in row.folded_names  # most usual names are
    return _ABSENT if is_surely_absent else get(row.values, key)
