"""The `math` reward: find a response's one final answer, and compare it with the right one.

We choose the answer ourselves because math-verify's own search merges boxes and falls back on earlier ones.
"""

import logging
import re
from decimal import Decimal
from fractions import Fraction
from typing import Literal

from math_verify import LatexExtractionConfig, parse, verify

# Its timeouts are alarms, which work only on the main thread. The pool kills instead, so it need not warn.
logging.getLogger("math_verify").setLevel(logging.ERROR)

Place = Literal["box", "marker", "end"]  # where a response states its answer

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-z])\s*")
_MARKER = re.compile(
    r"(?:####(?=[^\n]*+\s*+\Z|[^a-z\n]++$)"  # elsewhere it starts a Markdown heading
    r"|^A:|<answer>|\banswer\**(?::| is\b:?(?! correct| right| [a-z]+ (?:by|from|in|to)\b)))[\s*]*",
    re.IGNORECASE | re.MULTILINE,
)
_DECORATION = re.compile(r"<<[^<>]*>>|<[/|]?\w+\|?>|\*\*|__|\\?[$€£]|\\[()\[\]!,]|\^\{?\\circ\}?|°|\\displaystyle")
_TEXT = re.compile(r"\\(?:text[a-z]*|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}")
_PROSE = re.compile(r"(?<![\\a-z{])/?[a-z]{2,}(?::|\^\{?\d\}?)?|(?<= )[aI](?= [a-z]{2})|[.:?](?=\s|$)", re.IGNORECASE)
_NUMBER = re.compile(
    r"([-+]? ?(?:(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,3})?)"
    r"(?: ?/ ?([1-9]\d*))? ?(?:\\?%|[ghmsL])?"
)
_ALTERNATIVES = re.compile(r"^\D*\d.*\bor\b.*\d|\b([a-z]) ?=[^=]*[,;] ?\1 ?=")
_UNFINISHED = re.compile(r"[-+*/x×÷()\d\s.,]+")  # noqa: RUF001


def math_reward(response: str, answer: str | float) -> float:
    """1 if the response's final answer equals `answer`, and else 0."""
    gold = _gold(answer)
    statement, place = _final_statement(response)
    if gold == statement or (gold.isalpha() and gold.lower() == statement.lower()):
        return 1.0
    if _number(gold):
        return float(_same_number(gold, _formula(statement, place)))
    if place != "box" and not _PROSE.search(gold) and re.search(r"(?<![\\a-z{])[a-z]{2,} ", statement):
        statement = _formula(statement, place)
    return float(_equivalent(gold, statement))


def final_answer(response: str) -> str:
    """The response's final answer in a form that equal answers share, for voting. Empty if it has none."""
    statement, place = _final_statement(response)
    formula = re.split(r"=", _formula(statement, place))[-1].strip()
    values = _number(formula) if len(formula) < 100 else set()
    return (
        str(max(values)) if values else "".join((formula if formula and place != "box" else statement).lower().split())
    )


def warm_up() -> None:
    """Build the LaTeX parser now, so that the first response's time limit does not pay for it."""
    _equivalent(r"\frac{1}{2}", "0.5")


def _gold(answer: str | float) -> str:
    if not isinstance(answer, str | int | float | Decimal) or answer != answer or not str(answer).strip():
        raise ValueError(f"the answer must be text or a number, not {answer!r}")
    text = f"{Decimal(str(answer)):f}" if isinstance(answer, float) else str(answer)
    statement, place = _final_statement(text)
    gold = statement if statement and place != "end" else _clean(text)
    return re.sub(r"^(-?[\d.,]+)(?: (?!pi\b)[a-z]{2,})+(?:\^\d)?$", r"\1", gold)  # without its unit


def _final_statement(text: str) -> tuple[str, Place]:
    """The last box, else the line after the last marker, else the last sentence with a digit."""
    if boxes := list(_BOX.finditer(text)):
        return _clean(_braced(text[boxes[-1].end() :])), "box"
    markers = list(_MARKER.finditer(text))
    sentences = re.split(r"\n|(?<=[.!?]) +(?=[A-Z])", text[markers[-1].end() :] if markers else text)
    sentences = [cleaned for sentence in sentences if (cleaned := _clean(sentence).rstrip("!"))] or [""]
    if markers:
        return sentences[0], "marker"
    return next((sentence for sentence in reversed(sentences) if re.search(r"\d", sentence)), sentences[-1]), "end"


def _braced(text: str) -> str:
    if not text.startswith("{"):
        return re.split(r"[$\n]", text)[0]
    depth = 0
    for match in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return text[1 : match.start()]
    return ""  # cut off inside the box


def _clean(text: str) -> str:
    text = text.replace("{,}", ",").replace("\N{MINUS SIGN}", "-").replace("\\\\", "\\\\ ")
    text = re.sub(r"(?<!\\)\\[ ;]|~", " ", _DECORATION.sub("", _TEXT.sub(r" \1", text)))
    return " ".join(text.split()).rstrip(". ")


def _formula(statement: str, place: Place) -> str:
    """The formula among a statement's words: a box's only one, the first after a marker, or else the last."""
    parts = _PROSE.split(re.sub(r"(?<=\d),? and (?=-?\d)", ", ", statement))  # keeps a list in one piece
    formulas = [part.strip(" ,;#*`\"'") for part in parts if re.search(r"\d|\\pi", part)]
    if not formulas or _ALTERNATIVES.search(statement) or (place == "box" and len(formulas) > 1):
        return ""
    formula = formulas[-1 if place == "end" else 0].rstrip("( ")
    return formula.strip("()") if formula.count("(") != formula.count(")") else formula


def _number(text: str) -> set[Fraction]:
    """What a plain number or fraction may mean (a percentage has two readings); nothing for other text."""
    if not (match := _NUMBER.fullmatch(text)):
        return set()
    value = Fraction(Decimal(re.sub("[, ]", "", match[1]))) / Fraction(Decimal(match[2] or 1))
    return {value, value / 100} if text.endswith("%") else {value}


def _same_number(gold: str, formula: str) -> bool:
    formula = re.sub(r"^\(([^()]*)\)$", r"\1", re.split(r"=|\\approx|≈", formula)[-1].strip())
    rights, values = _number(gold), _number(formula)
    if "%" in gold and "%" in formula:
        rights, values = _number(gold.rstrip("\\%")), _number(formula.rstrip("\\%"))
    # Credit for "28 + 29" or "84 / 2" would teach a policy to repeat the question.
    if values and not ("/" in formula and all(right.denominator == 1 for right in rights)):
        return any(_close(right, value) for right in rights for value in values)
    if _UNFINISHED.fullmatch(re.sub(r"\\(?:times|cdot|div)", "*", formula)) or re.search(r"\d \d", formula):
        return False
    return bool(re.search(r"[\\^{]", formula)) and _equivalent(gold, formula)


def _close(right: Fraction, value: Fraction) -> bool:
    """Whole numbers match exactly, and others to six decimals, or to four digits if they are tiny."""
    tolerance = 0 if right.denominator == 1 else min(Fraction(1, 2_000_000), abs(right) / 10_000)
    return abs(right - value) <= tolerance


def _equivalent(gold: str, formula: str) -> bool:
    right, value = (
        parse(f"\\boxed{{{text}}}", [LatexExtractionConfig()], extraction_mode="first_match", parsing_timeout=None)
        for text in (gold, formula)
    )
    if not verify(right, value, timeout_seconds=None):
        return False
    try:
        # math-verify rounds, so to it all tiny numbers are equal.
        a, b = right[0].doit().evalf(), value[0].doit().evalf()
        return bool(abs(a) > 1e-4 or abs(a - b) <= 1e-4 * abs(a))
    except (AttributeError, TypeError, ValueError):  # not numbers
        return True
