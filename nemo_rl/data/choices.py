"""The choices of a multiple-choice question: finding them in a row, and writing them into a prompt."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count, islice, product, takewhile
from string import ascii_uppercase
from typing import Any

from nemo_rl.data.columns import find, first_value, get, has_column, is_blank, parse_cell
from nemo_rl.data.files import RawRow

CHOICE_KEYS = ("choices", "options", "question.choices", "answer_choices", "endings", "multiple_choice_targets")
# Columns that name the right choice. Elsewhere most of these names mean other things.
RIGHT_CHOICE_KEYS = (
    "answerKey",
    "answer_key",
    "answer_idx",
    "answer_index",
    "correct_answer",
    "correct_option",
    "correct_choice",
    "correct_index",
    "correct",
    "correctAnswer",
    "correct answer",
    "correct option",
    "cop",
    "gold",
    "label",
)

# A column that holds one choice, such as `A`, `option_a`, `opa`, `answerA`, `ending0` or `sol1`.
_CHOICE_COLUMN = re.compile(
    r"(?P<stem>(?:option|opt|op|choice|answer)[ _-]?|)(?P<letter>[a-z])"
    r"|(?P<numbered_stem>(?:option|opt|choice|ending|sol|answer)[ _-]?)(?P<number>\d\d?)"
)
# A label before a choice's text: `(A)`, `A)`, `A.` or `A:`. The point of 1.5 and the colon of 1:2 are not a label's.
_LABEL = re.compile(r"(?<![^\s,;])[(\[]?(?:([A-Za-z]) ?[)\].:．、]|(\d\d?)(?: ?[)\]]|[.:](?=\s)))")  # noqa: RUF001
# Some punctuation must follow a label in a prompt, or "a cat" would be choice a.
_PUNCTUATION = r")\]}>.:*=\"'．、）：\-"  # noqa: RUF001
_AFTER_A_LABEL = rf" ?[{_PUNCTUATION}](?P<rest>[\s{_PUNCTUATION}]{{0,5}})"
_NUMBER = re.compile(r"\s*-?\d+(?:\.\d+)?\s*")
_MAX_LABELS = 1000  # ready-made text is searched for no more than this many


@dataclass(frozen=True)
class Choices:
    """The choices of one multiple-choice question."""

    texts: list[str]
    labels: list[str]  # what the prompt calls each, such as A, B and C
    columns: tuple[str, ...]  # where the row has them
    first_number: int | None = None  # 0 or 1, if the row itself numbers them
    written: str | None = None  # the row's own text, if it has them ready-made

    def render(self) -> str:
        """Return the choices as a prompt shows them, one on each line."""
        if self.written is not None:
            return self.written
        return "\n".join(f"{label}. {text}" for label, text in zip(self.labels, self.texts, strict=True))

    def as_listed_in(self, prompt: str) -> "Choices | None":
        """Return the choices with the prompt's own labels if it already lists them, and otherwise None."""
        if self.written is not None and self.written in prompt:
            return self
        if self.texts and self.texts == self.labels:  # they are only the letters of what the prompt lists
            return self
        if not self.texts or not all(text in prompt for text in self.texts):
            return None
        total = len(self.texts)
        letters = _letters(total)
        lower_case = [letter.lower() for letter in letters]
        for labels in (self.labels, letters, lower_case, _numbers(1, total), _numbers(0, total)):
            if all(_follows_label(prompt, label, text) for label, text in zip(labels, self.texts, strict=True)):
                return replace(self, labels=labels)
        return None


def find_choices(row: RawRow) -> Choices | None:
    """Return the row's choices, or None if it has none in a known form."""
    # ReClor's `answers` are choices, and another column says which is right. SQuAD's are all right.
    has_answers_to_choose = "answers" in row.folded_names and has_column(row, None, RIGHT_CHOICE_KEYS)
    key, value = find(row, None, (*CHOICE_KEYS, "answers") if has_answers_to_choose else CHOICE_KEYS)
    if value is not None and (choices := _from_cell(parse_cell(value), key)):
        return choices
    return _from_columns(row)


def _from_cell(value: Any, key: str) -> Choices | None:
    """Read the choices in one cell, which may be text, a dict or a list. Return None if it holds something else."""
    if isinstance(value, str):
        return _from_text(value.strip(), key)
    if isinstance(value, dict) and isinstance(texts := get(value, "text"), list):  # as in ARC
        labels = get(value, "label")
        return _make_choices(texts, labels if isinstance(labels, list) else [], (key,))
    if isinstance(value, dict):
        filled = {_bare_label(str(label)): text for label, text in value.items() if not is_blank(text)}
        # Any other object holds settings, such as {"temperature": 0.7}.
        if all(len(label) == 1 or label.isdecimal() for label in filled):
            return _make_choices(list(filled.values()), list(filled), (key,))
        return None
    if not isinstance(value, list):
        return None
    if all(isinstance(item, dict) for item in value):
        if any("finish_reason" in item for item in value):  # a model's replies, as OpenAI's API returns them
            return None
        # Only the text and the label are read, because another field may say which choice is right.
        texts = [first_value(item, ("text", "value", "content")) for item in value]
        labels = [first_value(item, ("label", "key")) for item in value]
        return _make_choices(texts, labels, (key,))
    return _from_list(value, key)


def _bare_label(name: str) -> str:
    """Return the letter or the number in a name such as `(A)` or `option_a`, or else the name."""
    match = _CHOICE_COLUMN.fullmatch(name.strip().lower())
    if match and (match["stem"] or match["number"]):
        return (match["letter"] or match["number"]).upper()
    return name.strip(" ().")


def _from_list(items: list[Any], key: str) -> Choices | None:
    """Read a list of choices, each of which may begin with its label, as AQuA's `A)5` does."""
    found = []
    for item in items:
        if isinstance(item, str) and (match := _LABEL.match(item.strip())):
            found.append(match)
    labels = [match[1] or match[2] for match in found]
    if len(found) == len(items) and _are_in_order(labels):
        return _make_choices([match.string[match.end() :] for match in found], labels, (key,))
    return _make_choices(items, [], (key,))


def _from_text(text: str, key: str) -> Choices | None:
    """Read ready-made text, such as `A) oak B) granite`, or a choice on each line."""
    candidates = list(islice(_LABEL.finditer(text), _MAX_LABELS))
    for expected in (ascii_uppercase, ascii_uppercase.lower(), _numbers(1, 99)):
        found: list[re.Match[str]] = []
        for match in candidates:
            if len(found) < len(expected) and (match[1] or match[2]) == expected[len(found)]:
                found.append(match)
        if len(found) >= 2:
            ends = [match.start() for match in found[1:]] + [len(text)]
            texts = [text[match.end() : end].strip(" \t\r\n,;") for match, end in zip(found, ends, strict=True)]
            first_number = 1 if expected[0] == "1" else None
            return Choices(texts, list(expected[: len(found)]), (key,), first_number, written=text)
    for separator in ("\n", "|"):
        if separator == "|" and "$" in text:  # in LaTeX, a bar is an absolute value
            continue
        if separator in text:
            parts = [part for part in text.split(separator) if part.strip()]
            return _make_choices(parts, [], (key,))
    return Choices([], [], (key,), written=text)


def _from_columns(row: RawRow) -> Choices | None:
    """Read choices that have a column each."""
    for stem, labels, columns in _column_series(tuple(row.values)):
        if not stem and not _are_choices(row, columns):
            continue
        if stem.startswith("answer") and _are_replies(row):
            continue
        if choices := _make_choices([row.values[name] for name in columns], labels, columns):
            return choices
    return None


@lru_cache(maxsize=256)
def _column_series(names: tuple[str, ...]) -> list[tuple[str, list[str], tuple[str, ...]]]:
    """Return the stem, the labels and the columns of each series, such as `option_a`, `option_b` and `option_c`."""
    by_stem: dict[str, dict[str, str]] = {}
    for name in names:
        if match := _CHOICE_COLUMN.fullmatch(name.strip().lower()):
            if match["letter"]:
                by_stem.setdefault(match["stem"], {})[match["letter"].upper()] = name
            else:
                by_stem.setdefault(match["numbered_stem"], {})[str(int(match["number"]))] = name
    series = []
    for stem, by_label in by_stem.items():
        labels = _leading_run(by_label)
        series.append((stem, labels, tuple(by_label[label] for label in labels)))
    return series


def _leading_run(names: dict[str, str]) -> list[str]:
    """Return the labels from the first (A, 0 or 1) up to any gap, so that a column `Q` is no choice."""
    if "A" in names:
        expected = list(ascii_uppercase)
    elif "0" in names:
        expected = _numbers(0, len(names))
    else:
        expected = _numbers(1, len(names))
    return list(takewhile(lambda label: label in names, expected))


def _are_choices(row: RawRow, columns: tuple[str, ...]) -> bool:
    """Whether columns named by a bare letter are choices. They may as well be operands, as `a` and `b` often are."""
    answer = find(row, None, ("answer", "target", *RIGHT_CHOICE_KEYS))[1]
    if isinstance(answer, str) and answer.strip().lower() in [name.strip().lower() for name in columns]:
        return True
    if not all(name.isupper() for name in columns):
        return False
    return len(columns) >= 4 or not any(_NUMBER.fullmatch(str(row.values[name])) for name in columns)


def _are_replies(row: RawRow) -> bool:
    """Whether columns such as `answer_a` and `answer_b` are replies that were compared, and not choices to show."""
    return "chosen" in row.folded_names or not has_column(row, None, ("answer", "target", *RIGHT_CHOICE_KEYS))


def _make_choices(items: list[Any], labels: list[Any], columns: tuple[str, ...]) -> Choices | None:
    """Make choices of these values, or return None if they are too few or nested.

    The row's own labels are kept if they are letters. Otherwise the choices are called A, B, C and so on.
    """
    row_labels = []
    if len(labels) == len(items):
        row_labels = [str(label).strip(" ().") for label in labels]
    if row_labels and set(row_labels) == set(_numbers(1, len(row_labels))):  # put numbered choices in order
        by_label = dict(zip(row_labels, items, strict=True))
        row_labels = _numbers(1, len(row_labels))
        items = [by_label[label] for label in row_labels]

    total = len(items)
    while total and is_blank(items[total - 1]):  # a table pads the rows that have fewer choices
        total -= 1
    items = items[:total]
    row_labels = row_labels[:total]
    if total < 2 or any(isinstance(item, list | dict) for item in items):
        return None

    texts = ["" if is_blank(item) else str(item).strip() for item in items]
    are_letters = all(len(label) == 1 and label.isalpha() for label in row_labels)
    if are_letters and len(set(row_labels)) == total:
        return Choices(texts, row_labels, columns)
    if row_labels in (_numbers(0, total), _numbers(1, total)):
        return Choices(texts, _letters(total), columns, first_number=int(row_labels[0]))
    return Choices(texts, _letters(total), columns)


def _are_in_order(labels: list[str]) -> bool:
    """Whether these labels are A, B, C and so on in either case, or count up from 0 or 1."""
    total = len(labels)
    return [label.upper() for label in labels] == _letters(total) or labels in (_numbers(0, total), _numbers(1, total))


def _follows_label(prompt: str, label: str, text: str) -> bool:
    """Whether the prompt has this text right after this label, with only punctuation between them."""
    for match in re.finditer(rf"(?<![A-Za-z0-9]){re.escape(label)}{_AFTER_A_LABEL}", prompt):
        # The text may itself begin with punctuation, as -3 does.
        if any(prompt.startswith(text, start) for start in range(match.start("rest"), match.end() + 1)):
            return True
    return False


def _letters(total: int) -> list[str]:
    """Return A to Z, and then AA, AB and so on."""

    def endless() -> Iterator[str]:
        for length in count(1):
            yield from map("".join, product(ascii_uppercase, repeat=length))

    return list(islice(endless(), total))


def _numbers(first: int, total: int) -> list[str]:
    return [str(number) for number in range(first, first + total)]
