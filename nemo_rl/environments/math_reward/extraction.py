"""Find where a response states its final answer.

We do this ourselves because math-verify's search falls back on earlier boxes and on parts of a formula.
"""

import re
from dataclasses import dataclass
from typing import Literal

from nemo_rl.environments.math_reward import vocabulary
from nemo_rl.environments.math_reward.notation import normalize
from nemo_rl.environments.math_reward.numerals import MAGNITUDES
from nemo_rl.environments.math_reward.units import could_be_variables, read_unit

MAX_LENGTH = 1000  # characters in a statement; the limit bounds all later work on it
_CONTEXT = 120  # characters on either side of a box or a marker that are read with it

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-z])\s*")
_MARKER = re.compile(
    r"(?:(?<!#)####(?!#)(?=[^#\n]*+\s*+\Z|[^a-z#\n]++$)"  # elsewhere it starts a Markdown heading
    r"|^A:|<answer>|答案(?:是|为|[:\uff1a])[:\uff1a]?"
    r"|\banswer\**(?::| is\b:?(?! correct| right| [a-z]+ (?:by|from|in|to)\b(?<!equal to))))[\s*]*",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_END = re.compile(
    r"\n|(?<=。)|(?<=</answer>)|(?<=[.!?])(?<!\bMrs\.)(?<!\b[MD][sr]\.)(?<!\b[A-J]\.) +(?=[A-Z])"
)
_BETWEEN_BOXES = re.compile(r"[ ,;$]*(?:(?:and|or|或|和)[ ,$]*)?(?:\w+ ?= ?)?")
_SECOND_THOUGHTS = re.compile(
    r"(?:^|[.!?\n])[ *]*(?:but )?(?:no\b[,.:!]|or\b|wait|actually|alternatively|correction|oops|sorry|maybe|perhaps"
    r"|(?:it|the answer) (?:could|might|may)\b)",
    re.IGNORECASE,
)
_DISOWNS = re.compile(
    r"[ ,]*(?:\(?or\b|或|\?|(?:which |but that )?is(?:n't| not| wrong| incorrect)(?! (?:a|an|in)\b))"
    r"|\^\{?\d|\\sqrt|\\pi|\}\{"  # the box is only a part of a formula
)


@dataclass(frozen=True)
class Statement:
    """The normalized text that holds an answer, and how it was found."""

    text: str
    place: Literal["box", "marker", "end"]


def final_statements(content: str, *, expect_digits: bool = True) -> list[Statement]:
    """Return the statement of the final answer, then any later one that might replace it. All must be right.

    The answer is in the last box, or else after the last marker, or else in the last sentence. The list is empty if
    the response gives no answer or withdraws it.

    Args:
        content: The response, without its reasoning.
        expect_digits: Whether to pass over closing sentences that hold no digit, such as "I hope that helps."
    """
    statement, rest = _marked_statement(content)
    if statement is None:
        statement = _last_sentence(content, expect_digits)
    statements = [statement]
    if statement.place == "box":
        later, _ = _marked_statement(rest)
        if later and re.search(r"\d|^\(?[A-J]\)?$", later.text):
            statements.append(later)
    if second_thoughts := _SECOND_THOUGHTS.search(rest):
        statements.append(_last_sentence(rest[second_thoughts.start() :], expect_digits))
    if not all(statement.text for statement in statements):
        return []
    return statements


def right_statement(answer: str) -> Statement:
    """Return the answer in a worked solution's box or after its marker, or else all of the text."""
    if boxes := _last_boxes(answer):
        return Statement(_normalize(boxes.text, is_math=True), "box")
    if _MARKER.search(answer):
        statement, _ = _marked_statement(answer)
        if statement and statement.text:
            return statement
    return Statement(normalize(answer[: 10 * MAX_LENGTH], is_math=True), "box")


def _marked_statement(content: str) -> tuple[Statement | None, str]:
    """Return what the last box or marker holds, with no text if it is withdrawn, and the content after it."""
    if boxes := _last_boxes(content):
        return Statement(_with_context(boxes, content), "box"), content[boxes.end :]
    markers = list(_MARKER.finditer(content))
    if not markers:
        return None, ""
    if _is_withdrawn_by(_lead_in(content, markers[-1].start())):
        return Statement("", "marker"), ""
    sentences = _SENTENCE_END.split(content[markers[-1].end() :])
    for index, sentence in enumerate(sentences):
        if len(sentence) > MAX_LENGTH or normalize(sentence):  # `\[` on a line of its own is not the answer yet
            if _lists_options(sentences[index : index + 2]):
                break
            return Statement(_asserted(sentence), "marker"), "\n".join(sentences[index + 1 :])
    return Statement("", "marker"), ""


def _last_sentence(content: str, expect_digits: bool) -> Statement:
    sentences = [sentence for sentence in _SENTENCE_END.split(content) if re.search(r"[^\W_]", sentence)]
    if not sentences:
        return Statement("", "end")
    index = len(sentences) - 1
    if expect_digits:
        index = max((i for i, sentence in enumerate(sentences) if re.search(r"\d", sentence)), default=index)
    if _SECOND_THOUGHTS.search("\n".join(sentences[index + 1 :])) or _lists_options(sentences[-2:]):
        return Statement("", "end")
    return Statement(_asserted(sentences[index]), "end")


def _lists_options(lines: list[str]) -> bool:
    """Return whether two lines only repeat a question's options."""
    return len(lines) == 2 and all(re.match(r"[ *(]*[A-J](?:[).:]|$)", line) for line in lines)


def _asserted(sentence: str) -> str:
    """Return a normalized sentence, or nothing if it asks or doubts."""
    text = _normalize(sentence.strip().rstrip("!"), is_math=False)
    if text.endswith("?") or vocabulary.DOUBT.search(text):
        return ""
    return text


def _normalize(text: str, *, is_math: bool) -> str:
    return normalize(text, is_math=is_math) if len(text) <= MAX_LENGTH else ""


@dataclass(frozen=True)
class _Boxes:
    text: str
    start: int
    end: int


def _last_boxes(content: str) -> _Boxes | None:
    r"""Return the last box, joined with those listed beside it: `\boxed{1} or \boxed{2}` gives `1, 2`."""
    openings = list(_BOX.finditer(content))
    if not openings:
        return None
    text, end = _inside(content, openings[-1].end())
    texts = [text]
    start = openings[-1].start()
    for opening in reversed(openings[:-1]):
        text, box_end = _inside(content, opening.end())
        between = content[box_end:start]
        if box_end > start or len(between) > _CONTEXT or not _BETWEEN_BOXES.fullmatch(normalize(between)):
            break
        if text not in texts:
            texts.insert(0, text)
        start = opening.start()
        if end - start > MAX_LENGTH:
            break
    return _Boxes(", ".join(texts), start, end)


def _inside(content: str, start: int) -> tuple[str, int]:
    """Return what the box that opens at `start` holds, and where it ends. One that never closes holds nothing."""
    window = content[start : start + MAX_LENGTH]
    if not window.startswith("{"):
        text = re.split(r"[$\n]", window)[0]
        return text, start + len(text)
    depth = 0
    for match in re.finditer(r"\\.|[{}]", window):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return window[1 : match.start()], start + match.end()
    return "", len(content)


def _with_context(boxes: _Boxes, content: str) -> str:
    """Return a box's text with the magnitude or unit that follows it, or nothing if its sentence withdraws it."""
    before = _lead_in(content, boxes.start)
    after = normalize(_SENTENCE_END.split(content[boxes.end : boxes.end + _CONTEXT])[0])
    if _is_withdrawn_by(before) or _DISOWNS.match(after) or content.endswith("-", 0, boxes.start):
        return ""
    text = _normalize(boxes.text, is_math=True)
    if not text[-1:].isdigit():
        return text
    if magnitude := re.match(rf"(?:{'|'.join(MAGNITUDES)})(?![a-z米克])", after):
        return f"{text} {magnitude[0]}"
    unit, rest = read_unit(after)
    if unit and after.endswith(rest) and not (rest and could_be_variables(after.removesuffix(rest))):
        return f"{text} {after.removesuffix(rest)}"
    return text


def _lead_in(content: str, end: int) -> str:
    """Return the words of the clause that runs up to a box or a marker."""
    sentence = _SENTENCE_END.split(content[max(0, end - _CONTEXT) : end])[-1]
    return normalize(re.split(r"[,;]", sentence)[-1])


def _is_withdrawn_by(lead_in: str) -> bool:
    if re.search(r"(?:\\ne|!=|(?<![-=])>|<|\b(?:more|less|greater|fewer|other) than)$", lead_in):
        return True
    return bool(vocabulary.DOUBT.search(lead_in) or vocabulary.DENIES_WHAT_FOLLOWS.search(lead_in))
