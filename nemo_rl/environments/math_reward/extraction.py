"""Find where a response states its final answer.

We do this ourselves because math-verify's search falls back on earlier boxes and on parts of a formula.
"""

import re
from dataclasses import dataclass
from typing import Literal

from nemo_rl.environments.math_reward import vocabulary
from nemo_rl.environments.math_reward.notation import normalize
from nemo_rl.environments.math_reward.numerals import MAGNITUDES, in_digits, read_number
from nemo_rl.environments.math_reward.units import could_be_variables, read_unit

MAX_LENGTH = 1000  # characters in a statement; the limit bounds all later work on it
_CONTEXT = 120  # characters on either side of a box or a marker that are read with it

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-z])\s*")
_MARKER = re.compile(
    r"(?:(?<!#)####(?!#)(?=[^#\n]*+\s*+\Z|[^a-z#\n]++$)"  # elsewhere it starts a Markdown heading
    r"|^A:|<answer>|答案(?:是|为|[:\uff1a])[:\uff1a]?"
    r"|\banswer\**(?::| is\b:?(?! correct| right| [a-z]+ (?:by|from|in|to|with)\b(?<!equal to))))[\s*]*",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_END = re.compile(
    r"\n|(?<=。)|(?<=</answer>)|(?<=[.!?])(?<!\bMrs\.)(?<!\b[MD][sr]\.)(?<!\b[A-J]\.) +(?=[A-Z])"
)
_BETWEEN_BOXES = re.compile(r"[ ,;$]*(?:\(?(?:and|和|(?P<either>or|或))[ ,$]*)?(?:\w+ ?= ?)?")
_SECOND_THOUGHTS = re.compile(
    r"(?:^|[.!?\n])[ *]*(?:(?:but|hmm+),? )?(?:no\b[,.:!]|or\b|(?:no )?wait|actually|alternatively|correction|oops"
    r"|sorry|maybe|perhaps|on second thought|I (?:made an? (?:mistake|error)|was wrong)|it should be"
    r"|(?:that|this)(?: is|'s| was) (?:wrong|incorrect|not (?:right|correct))|however,? the (?:correct|right|actual)"
    r"|(?:it|the answer) (?:could|might|may)\b)",
    re.IGNORECASE,
)
_DISOWNS = re.compile(r"[ ,]*(?:\?|(?:which |but that )?is(?:n't| not| wrong| incorrect)(?! (?:a|an|in)\b))")
_ALTERNATIVE = re.compile(r"(?:[ ,]*|, \d+,? |[a-z]+ (?=or \d))(?:\(?or\b|或者?)(?: equivalently,?)?")

# With one of these beside it, a box holds only a part of a value.
_OPERATOR = r"(?:[+/^]|\\(?:times|cdot|div|pm|sqrt|frac))"
_VALUE_BEFORE_BOX = re.compile(
    rf"(?:{_OPERATOR} ?\{{?|\}}\{{|(?:[\d}}]|\b[a-z]) ?[-*]|\b(?:negative|minus|half of|twice)|\}} to)$"
)
_VALUE_AFTER_BOX = re.compile(
    rf"(?:{_OPERATOR}|[-*]) ?[{{(]?\d|\+|\\sqrt|\\pi|\}}\{{|(?:squared|cubed|factorial|and a half)\b"
    rf"|(?i:{vocabulary.MAGNITUDE_WORDS})\b"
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
        if later and re.search(r"\d|^\(?[A-J]\)?$", in_digits(later.text)):
            statements.append(later)
        after = _lead_out(rest, 0)
        if alternative := _ALTERNATIVE.match(after):  # `\boxed{1/2}, or 0.5`
            statements.append(Statement(_asserted(after[alternative.end() :]), "marker"))
            rest = "".join(_SENTENCE_END.split(rest, maxsplit=1)[1:])
    if second_thoughts := _SECOND_THOUGHTS.search(rest):
        statements.append(_last_sentence(rest[second_thoughts.start() :], expect_digits))
    if not all(statement.text for statement in statements):
        return []
    return statements


def right_statement(answer: str) -> Statement | None:
    """Return the answer in a worked solution's box or after its marker, or else all of the text.

    There is no statement in free text that is longer than any response's statement can be.
    """
    boxes = _last_boxes(answer)
    if boxes and (text := _normalize(boxes.text, is_math=True)):
        return Statement(text, "box")
    statement, _ = _after_last_marker(answer)
    if statement and statement.text and not _BOX.search(statement.text):
        return statement
    if boxes:
        return Statement("", "box")
    if len(answer.strip()) > MAX_LENGTH:
        return None
    return Statement(normalize(answer, is_math=True), "box")


def without_frame(content: str) -> str:
    """Return a response without the box that holds all of it, or the marker that it begins with."""
    content = content.strip()
    if box := re.fullmatch(r"\$*\\boxed\{(.*)\}\$*", content, re.DOTALL):
        return box[1]
    content = re.sub(r"^(?i:the )?(?i:final )?", "", content)
    if marker := _MARKER.match(content):
        return content[marker.end() :].removesuffix("</answer>")
    return ""


def _marked_statement(content: str) -> tuple[Statement | None, str]:
    """Return what the last box or marker holds, with no text if it is withdrawn, and the content after it."""
    if boxes := _last_boxes(content):
        return Statement(_with_context(boxes, content), "box"), content[boxes.end :]
    return _after_last_marker(content)


def _after_last_marker(content: str) -> tuple[Statement | None, str]:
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
            if all(read_number(normalize(line[:MAX_LENGTH])) for line in [*sentences, ""][index : index + 2]):
                break  # a column of numbers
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
    r"""Return the last box, joined with those listed beside it: `\boxed{1} and \boxed{2}` gives `1, 2`."""
    openings = list(_BOX.finditer(content))
    if not openings:
        return None
    text, end = _inside(content, openings[-1].end())
    texts = [text]
    separator = ", "
    start = openings[-1].start()
    for opening in reversed(openings[:-1]):
        text, box_end = _inside(content, opening.end())
        between = content[box_end:start]
        if not text or box_end > start or len(between) > _CONTEXT or "." in between:
            break
        link = _BETWEEN_BOXES.fullmatch(normalize(between))
        if not link:
            break
        if link["either"]:
            separator = " or "
        if text not in texts:
            texts.insert(0, text)
        start = opening.start()
        if end - start > MAX_LENGTH:
            break
    return _Boxes(separator.join(texts), start, end)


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
    after = _lead_out(content, boxes.end)
    if _is_withdrawn_by(before) or _DISOWNS.match(after) or _VALUE_BEFORE_BOX.search(before):
        return ""
    if re.fullmatch(r"[-\d]", content[boxes.start - 1 : boxes.start]) or re.match(r"\.?\d", content[boxes.end :]):
        return ""
    text = _normalize(boxes.text, is_math=True)
    if not text[-1:].isdigit():
        return text
    if suffix := re.match(rf"(?:{'|'.join(MAGNITUDES)}|[ap]\.?m)(?![a-z米克])", after, re.IGNORECASE):
        return f"{text} {suffix[0]}"
    if _VALUE_AFTER_BOX.match(after):
        return ""
    unit, rest = read_unit(after)
    name = after.removesuffix(rest)
    begins_a_phrase = could_be_variables(name) and re.match(r" (?!of\b)", rest)  # `\boxed{5} A is larger`
    if unit and after.endswith(rest) and not begins_a_phrase:
        return f"{text} {name}"
    if re.match(r"[a-zA-Z]\b", content[boxes.end :]):  # `\boxed{5}k`
        return ""
    return text


def _lead_out(content: str, start: int) -> str:
    """Return the rest of the sentence that a box is in."""
    return normalize(_SENTENCE_END.split(content[start : start + _CONTEXT])[0])


def _lead_in(content: str, end: int) -> str:
    """Return the words of the clause that runs up to a box or a marker."""
    sentence = _SENTENCE_END.split(content[max(0, end - _CONTEXT) : end])[-1]
    return normalize(re.split(r"[,;]", sentence)[-1])


def _is_withdrawn_by(lead_in: str) -> bool:
    if re.search(r"(?:\\ne|!=|(?<![-=])>|<|\b(?:more|less|greater|fewer|other) than)$", lead_in):
        return True
    return bool(vocabulary.DOUBT.search(lead_in) or vocabulary.DENIES_WHAT_FOLLOWS.search(lead_in))
