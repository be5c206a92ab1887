"""Rows whose reply is marked as a bad one, as in the unpaired preferences of KTO."""

from typing import Any

from nemo_rl.data.choice_numbers import whole_number
from nemo_rl.data.columns import find, where
from nemo_rl.data.files import Row
from nemo_rl.errors import UserError


class ReplyLabels:
    """Reads the labels of one source's replies.

    `false` marks a bad reply. A `label` of 0 may do so too, or be a class such as "negative". The whole source shows
    which, so `check` comes after its last row.
    """

    def __init__(self, label_key: str | None) -> None:
        self._label_key = label_key
        self._first_zero: str | None = None  # its location
        self._has_other_classes = False
        self._reply_by_label: dict[int, Any] = {}
        self._numbered_rows = 0
        self._replies_vary = False

    def column(self, row: Row) -> str:
        """Return the name of the row's column of labels, or ""."""
        return find(row, self._label_key, ("kto_tag", "label"))[0]

    def is_unwanted(self, row: Row, reply: Any) -> bool:
        """Whether the row marks this reply of its own as a bad one."""
        key, label = find(row, self._label_key, ("kto_tag", "label"))
        word = str(label).strip().lower()
        if word in ("true", "false"):
            return word == "false"
        number = whole_number(label)
        if self._label_key or key == "kto_tag":
            if number not in (0, 1):
                raise UserError(f"{where(row, key)}: a reply's label must be true, false, 1 or 0, not {label!r:.60}")
            return number == 0
        if number in (0, 1):
            self._observe(number, reply, where(row, key))
        elif label is not None:
            self._has_other_classes = True
        return False

    def check(self) -> None:
        """Refuse labels of 0 and 1 that may mark bad replies, since those rows have been read as good ones."""
        replies_name_the_class = not self._replies_vary and self._numbered_rows > len(self._reply_by_label)
        if self._first_zero and not self._has_other_classes and not replies_name_the_class:
            raise UserError(
                f"{self._first_zero}: 0 may mark a reply that must not be learned, or be a class. Set "
                "data.label_key=label to leave such replies out, or data.ignore_columns=[label] to keep them."
            )

    def _observe(self, number: int, reply: Any, location: str) -> None:
        self._numbered_rows += 1
        if number == 0 and self._first_zero is None:
            self._first_zero = location
        if self._reply_by_label.setdefault(number, reply) != reply:
            self._replies_vary = True
