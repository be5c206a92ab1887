"""Labels that mark a row's reply as good or bad, as in the unpaired preferences of KTO."""

from typing import Any

from nemo_rl.data.choice_numbers import whole_number
from nemo_rl.data.columns import find, where
from nemo_rl.data.files import RawRow
from nemo_rl.errors import UserError

# Whether each label means a good reply.
_VERDICTS = {"true": True, "false": False, "desirable": True, "undesirable": False, "chosen": True, "rejected": False}
# The same for labels that may as well be classes.
_POSSIBLE_VERDICTS = {
    "1": True,
    "0": False,
    "-1": False,
    "good": True,
    "bad": False,
    "correct": True,
    "incorrect": False,
}


class ReplyLabels:
    """Reads the labels of one source's replies.

    `false` marks a bad reply. A `label` of 0 or "bad" may do so too, or be a class such as "negative". The whole source
    shows which, so `check` comes after its last row.
    """

    def __init__(self, label_key: str | None) -> None:
        self._label_key = label_key
        self._ambiguous_labels: dict[str, str] = {}  # each label that may mark a bad reply, with its first location
        self._has_other_classes = False
        self._reply_by_label: dict[str, Any] = {}
        self._labelled_rows = 0
        self._replies_vary = False

    def column(self, row: RawRow) -> str:
        """Return the name of the row's column of labels, or ""."""
        return find(row, self._label_key, ("kto_tag", "label"))[0]

    def verdict(self, row: RawRow) -> bool:
        """Return whether the row marks its reply as a good one, in data where a label can mean nothing else."""
        key, label = find(row, self._label_key, ("kto_tag", "label"))
        if label is None:
            raise UserError(
                f"{row.location}: no label says whether the reply is good or bad. The row has {list(row.values)}; "
                "data.label_key names the column of labels."
            )
        verdict = (_VERDICTS | _POSSIBLE_VERDICTS).get(_word(label))
        if verdict is None:
            raise UserError(f"{where(row, key)}: a reply's label must be true, false, 1 or 0, not {label!r:.60}")
        return verdict

    def is_unwanted(self, row: RawRow, reply: Any) -> bool:
        """Whether the row marks this reply of its own as a bad one."""
        key, label = find(row, self._label_key, ("kto_tag", "label"))
        word = _word(label)
        if word in _VERDICTS:
            return not _VERDICTS[word]
        if self._label_key or key == "kto_tag":
            return not self.verdict(row)
        if word in _POSSIBLE_VERDICTS:
            self._observe(word, reply, where(row, key))
        elif label is not None:
            self._has_other_classes = True
        return False

    def check(self) -> None:
        """Refuse labels that may mark bad replies, since those rows have been read as good ones."""
        are_classes = self._has_other_classes or len(self._reply_by_label) > 2
        replies_name_the_class = not self._replies_vary and self._labelled_rows > len(self._reply_by_label)
        if self._ambiguous_labels and not are_classes and not replies_name_the_class:
            word, location = next(iter(self._ambiguous_labels.items()))
            raise UserError(
                f"{location}: {word} may mark a reply that must not be learned, or be a class. Set "
                "data.label_key=label to leave such replies out, or data.ignore_columns=[label] to keep them."
            )

    def _observe(self, word: str, reply: Any, location: str) -> None:
        """Record a label that may be a verdict or a class, for `check` to decide."""
        self._labelled_rows += 1
        if not _POSSIBLE_VERDICTS[word]:
            self._ambiguous_labels.setdefault(word, location)
        if self._reply_by_label.setdefault(word, reply) != reply:
            self._replies_vary = True


def may_be_a_verdict(label: Any) -> bool:
    """Whether KTO would read this `label` as a verdict on its row's reply."""
    return _word(label) in _VERDICTS | _POSSIBLE_VERDICTS


def _word(label: Any) -> str:
    number = whole_number(label)
    return str(label if number is None else number).strip().lower()
