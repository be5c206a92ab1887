"""`data.prompt_template`: text with places for a row's prompt and its other columns."""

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
    return _PIECE.sub(lambda match: f"{{{match[0]}}}" if match["column"] or match["escaped"] else match[0], text)


class _Place(NamedTuple):
    column: str | None  # None is the prompt


class PromptTemplate:
    """Replaces `{prompt}` and `{column}`. All other braces are text, and `{{word}}` writes `{word}`."""

    def __init__(self, text: str) -> None:
        self._pieces: list[str | _Place] = []
        position = 0
        for match in _PIECE.finditer(text):
            self._pieces.append(text[position : match.start()])
            position = match.end()
            if match["latex"]:
                self._pieces.append(match["latex"])
            elif match["escaped"]:
                self._pieces.append("{" + match["escaped"] + "}")
            else:
                self._pieces.append(_Place(match["column"]))
        self._pieces.append(text[position:])

        places = [piece for piece in self._pieces if isinstance(piece, _Place)]
        if not places:
            raise UserError("data.prompt_template needs {prompt}, or a column's name in braces")
        self.wraps_prompt = _Place(None) in places
        self.columns = [place.column for place in places if place.column is not None]

    def fill(self, prompt: str, text_of: Callable[[str], str]) -> str:
        """Return the text with its places filled. Braces in what is filled in stay as they are."""
        parts = []
        for piece in self._pieces:
            if isinstance(piece, str):
                parts.append(piece)
            elif piece.column is None:
                parts.append(prompt)
            else:
                parts.append(text_of(piece.column))
        return "".join(parts)
