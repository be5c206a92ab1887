"""`data.prompt_template`: text with placeholders for a row's prompt and its other columns."""

import re
from collections.abc import Callable
from typing import NamedTuple

from nemo_rl.errors import UserError

_NAME = r"[^\W\d][\w.-]*(?: [\w.-]+)*"
_PIECE = re.compile(
    rf"""
    \{{prompt\}}
    # LaTeX's arguments, as in \boxed{{answer}}, \frac{{a}}{{b}} and x^{{n}}. One letter is an escape, as in \n.
    | (?P<latex> (?: \\[A-Za-z]{{2,}}+ | \^ | (?<=[^\W_])_ ) (?: (?!\{{prompt\}}) \{{[^{{}}]*+\}} )+ )
    | \{{\{{ (?!prompt\}}) (?P<escaped>(?-x:{_NAME})) \}}\}}
    | \{{ (?P<column>(?-x:{_NAME})) \}}
    """,
    re.VERBOSE,
)


def escaped(text: str) -> str:
    """Return a template that writes this text, with none of its braces taken for a column."""

    def escape(match: re.Match[str]) -> str:
        if match["column"] or match["escaped"]:
            return "{" + match[0] + "}"
        return match[0]

    return _PIECE.sub(escape, text)


class _Placeholder(NamedTuple):
    """A place in the template that is filled with a column's value or with the prompt."""

    column: str | None  # None is the prompt


class PromptTemplate:
    """Replaces `{prompt}` and `{column}`. All other braces are text, and `{{word}}` writes `{word}`."""

    def __init__(self, text: str) -> None:
        self._pieces: list[str | _Placeholder] = []
        position = 0
        for match in _PIECE.finditer(text):
            self._pieces.append(text[position : match.start()])
            position = match.end()
            if match["latex"]:
                self._pieces.append(match["latex"])
            elif match["escaped"]:
                self._pieces.append("{" + match["escaped"] + "}")
            else:
                self._pieces.append(_Placeholder(match["column"]))
        self._pieces.append(text[position:])

        placeholders = [piece for piece in self._pieces if isinstance(piece, _Placeholder)]
        if not placeholders:
            raise UserError("data.prompt_template needs {prompt}, or a column's name in braces")
        self.wraps_prompt = _Placeholder(None) in placeholders
        self.columns = [place.column for place in placeholders if place.column is not None]

    def fill(self, prompt: str, text_of: Callable[[str], str]) -> str:
        """Return the text with its placeholders filled. Braces in what is filled in stay as they are."""
        parts = []
        for piece in self._pieces:
            if isinstance(piece, str):
                parts.append(piece)
            elif piece.column is None:
                parts.append(prompt)
            else:
                parts.append(text_of(piece.column))
        return "".join(parts)
