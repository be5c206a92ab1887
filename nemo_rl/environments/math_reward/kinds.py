"""Decide the kind of a row's right answer."""

import re
import reprlib
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache

from nemo_rl.environments.math_reward import dates, prose
from nemo_rl.environments.math_reward.comparisons import (
    CalendarDate,
    Choice,
    Mathematics,
    Passage,
    Ratio,
    Remainder,
    RightAnswer,
    TimeOfDay,
    Words,
)
from nemo_rl.environments.math_reward.extraction import MAX_LENGTH, Statement, right_statement
from nemo_rl.environments.math_reward.quantities import read_quantity

Answer = str | float | Decimal | Sequence[str | float | Decimal]

_CHOICE = re.compile(r"\(? ?([A-J]|[a-d]) ?\)?|\(([A-Ja-j])\)(?: [^()]*)?|([A-J])\) [^()]*")
_CHOICES = re.compile(r"A?B?C?D?E?F?")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[-'., ]+[^\W_]+)*|[^\W\d_](?:[-' ][^\W\d_]{3,})+")
_FLOAT_WITH_NOISE = re.compile(r"-?\d+\.\d*?(?:0{9,}|9{9,})\d{1,2}")


def accepted_answers(answer: Answer) -> list[RightAnswer | Passage]:
    """Return the readings of a row's answer. A response is right if it gives any of them."""
    answers = answer if isinstance(answer, list | tuple) and answer else [answer]
    readings: list[RightAnswer | Passage] = []
    for each in answers:
        if not isinstance(each, str | int | float | Decimal) or each != each or not str(each).strip():
            raise ValueError(f"the answer must be text or a number, or a list of those, not {answer!r}")
        readings += readings_of(str(each))
    if not readings:
        raise ValueError(
            f"no response can give the answer {reprlib.repr(answer)}: it is only markup, or its last box is empty, "
            f"never closes or holds more than {MAX_LENGTH:,} characters"
        )
    return readings


@lru_cache(maxsize=1024)  # every response to a prompt has the same right answer
def readings_of(answer: str) -> tuple[RightAnswer | Passage, ...]:
    """Return the readings of one answer. There are none if it holds nothing that a response could give."""
    statement = right_statement(answer)
    if statement is None:
        return (Passage(answer),)
    if not statement.text:
        return ()
    return (*_kinds(statement, answer), Passage(answer))


def _kinds(statement: Statement, answer: str) -> tuple[RightAnswer, ...]:
    text = statement.text
    if kind := particular_kind(text):
        return (kind,)
    if statement.place == "marker":
        text = prose.value_phrase(statement) or text

    if _WORDS.fullmatch(text):
        number = read_quantity(text).number  # `twelve`
        return (Words(text), Mathematics(text)) if number else (Words(text),)
    if _FLOAT_WITH_NOISE.fullmatch(text) and len(text) >= 17:  # 0.1 + 0.2, as a data set's script printed it
        return Mathematics(text), Mathematics(f"{float(text):.13g}")
    if re.fullmatch(r"[-\d.,]+ [a-zA-Z]", answer.strip()) and read_quantity(answer).unit:
        return Mathematics(text), Mathematics(answer.strip())  # `5 m` is a product or a length
    return (Mathematics(text),)


def particular_kind(text: str) -> RightAnswer | None:
    """Return the answer if it is of a kind that only looks like mathematics."""
    if match := _CHOICE.fullmatch(text):
        return Choice((match[1] or match[2] or match[3]).upper())
    if len(text) > 1 and _CHOICES.fullmatch(text):
        return Choice(text)
    if (date := dates.find_date(text)) and date[1][0] == text:
        return CalendarDate(date[0])
    if (time := dates.find_time(text)) and time[1][0] == text:
        return TimeOfDay(time[0])
    if ":" in text and (ratio := Ratio.read(text)):
        return ratio
    return Remainder.read(text)
