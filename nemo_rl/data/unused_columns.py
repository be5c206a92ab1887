"""Telling the user which columns of text the model never sees."""

import logging
import re
from typing import Any

from nemo_rl.data.files import RawRow
from nemo_rl.data.passages import contains_text
from nemo_rl.data.task import Example, Task, Text

log = logging.getLogger("nemo_rl")

_MOST_LISTED = 30
_IDENTIFIER = re.compile(r"(?:^|[_ -])(?:id|ids|idx|uid|uuid|url|hash|stop_reason)$")
_LETTER = re.compile(r"[^\W\d_]")


class UnusedColumns:
    """Collects the text columns of one source that are in no prompt, response or answer."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._are_tasks = False

    def observe(self, row: RawRow, record: Task | Example, used_columns: set[str]) -> None:
        """Note the row's text columns that are not in `used_columns`, and that the record does not repeat."""
        self._are_tasks = isinstance(record, Task)
        for name, value in row.values.items():
            folded = name.strip().lower()
            if folded in used_columns or name in self._names or len(self._names) >= _MOST_LISTED:
                continue
            if _has_text(value) and not _IDENTIFIER.search(folded) and not _repeats(record, value):
                self._names.append(name)

    def report(self, source: str) -> None:
        """Warn of the text columns that the model never sees, if there are any."""
        if not self._names:
            return
        if self._are_tasks:
            finding = "are not in the prompt, though a reward or an environment can read them"
        else:
            finding = "are not used"
        log.warning(
            "%s: These text columns %s: %s. data.prompt_template can put a column in the prompt, and "
            "data.ignore_columns takes it off this list.",
            source,
            finding,
            ", ".join(self._names),
        )


def _has_text(value: Any) -> bool:
    """Whether a cell has a letter anywhere in it, however deeply it is nested."""
    if isinstance(value, dict):
        return any(map(_has_text, value.values()))
    if isinstance(value, list):
        return any(map(_has_text, value))
    return isinstance(value, str) and bool(_LETTER.search(value))


def _repeats(record: Task | Example, value: Any) -> bool:
    """Whether the value is a copy of text that the record has from another column."""
    if not isinstance(value, str):
        return False
    if isinstance(record, Task):
        return value == record.answer or any(contains_text(message["content"], value) for message in record.messages)
    for alternative in record.alternatives:
        if isinstance(alternative, Text):
            texts = [alternative.context, alternative.continuation]
        else:
            texts = [message["content"] for message in alternative.messages]
        if any(contains_text(text, value) for text in texts):
            return True
    return False
