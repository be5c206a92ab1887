"""The text that a question is about, such as a passage or a list of retrieved documents."""

import json
import re
from string import whitespace
from typing import Any

from nemo_rl.data.columns import first_value, get, is_blank

_TEXT_FIELDS = ("text", "contexts", "sentences", "content", "contents", "paragraph_text", "passage_text")
_POINTS_TO_ANSWER = re.compile(
    "answer|correct|expected|gold|label|relevan|select|solution|support|target|truth", re.IGNORECASE
)
_SHORT_TEXT_CHARACTERS = 100  # a longer text is not found inside another by chance
_NO_SPACES = str.maketrans("", "", whitespace)


def passage_text(value: Any) -> str:
    """Return a cell as paragraphs, or "" if its form is not known.

    Of an object that has a text, only that and the title are read, because its other fields may point to the answer.
    """
    if is_blank(value) or isinstance(value, bool):
        return ""
    if isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, dict):
        return _document_text(value)
    if not isinstance(value, list):
        return ""
    if len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], list):  # HotpotQA's [title, sentences]
        return _with_title(value[0], value[1])
    if all(isinstance(item, int | float) for item in value):
        return str(value) if value else ""
    if _is_grid(value):
        return _grid_text(value)
    return "\n\n".join(filter(None, map(passage_text, value)))


def contains_text(text: str, part: str) -> bool:
    """Whether `part` occurs in `text` as whole words, however either is spaced."""
    words = part.split(maxsplit=1)
    if not words:
        return True
    if words[0] not in text or part.translate(_NO_SPACES) not in text.translate(_NO_SPACES):
        return False
    if len(part) > _SHORT_TEXT_CHARACTERS or part == text:
        return True
    pattern = r"\s+".join(map(re.escape, part.split()))
    return re.search(rf"(?:\b|(?=\W)){pattern}(?:\b|(?<=\W))", text, re.ASCII) is not None


def _document_text(document: dict[str, Any]) -> str:
    """Return a dict as text: its title and body, its table, or else its JSON if no field may reveal the answer."""
    title = get(document, "title")
    body = first_value(document, _TEXT_FIELDS)
    if isinstance(title, list) and isinstance(body, list) and len(title) == len(body):  # a list for each field
        return "\n\n".join(map(_with_title, title, body))
    if isinstance(title, str) and body is not None:
        return _with_title(title, body)
    if body is not None:
        return passage_text(body)
    header = get(document, "header")
    rows = get(document, "rows")
    if _is_grid([header]) and _is_grid(rows):  # as in WikiSQL
        return _grid_text([header, *rows])
    is_empty = all(map(is_blank, document.values()))
    if is_empty or any(_POINTS_TO_ANSWER.search(str(name)) for name in document):
        return ""
    return json.dumps(document, ensure_ascii=False, default=str)  # facts, such as a customer's record


def _is_grid(value: Any) -> bool:
    """Whether this is a table, as a list of rows of plain cells."""
    if not isinstance(value, list) or not all(isinstance(row, list) for row in value):
        return False
    return not any(isinstance(cell, list | dict) for row in value for cell in row)


def _grid_text(rows: list[list[Any]]) -> str:
    """Return a table as text, with a line for each row and a bar between cells."""
    lines = []
    for row in rows:
        cells = ["" if is_blank(cell) else str(cell) for cell in row]
        lines.append(" | ".join(cells))
    return "\n".join(lines)


def _with_title(title: Any, body: Any) -> str:
    """Return a title on a line of its own, and then a body that is a text or a list of sentences."""
    sentences = body if isinstance(body, list) else [body]
    text = " ".join(passage_text(sentence).strip() for sentence in sentences)
    return f"{passage_text(title)}\n{text}".strip()
