"""What a number means as the answer to a multiple-choice question.

It may count the choices from 0 or from 1, or be the right choice itself. One row seldom shows which, so all the rows
of a source decide together.
"""

import logging
import re
from itertools import compress
from typing import Any

from nemo_rl.data.choices import Choices
from nemo_rl.data.passages import contains_text
from nemo_rl.errors import UserError

log = logging.getLogger("nemo_rl")

_FIRST_NUMBERS = {"index_from_0": 0, "index_from_1": 1}
_MEANINGS = {"index_from_0": "an index from 0", "index_from_1": "an index from 1", "value": "a choice's own value"}
_ADVICE = "Set data.choice_answer to index_from_0, index_from_1 or value."

_WHOLE_NUMBER = re.compile(r"\s*(-?\d{1,18})(?:\.0+)?\s*")
_QUANTITY = re.compile(r"[$€£(]?\s?(-?\d{1,18})(?:\.0+)?(?:\D{1,20})?")  # such as "4", "$4" or "4 cm"


def whole_number(value: Any) -> int | None:
    """Return the whole number that a cell holds, as a number or as text, and otherwise None."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    match = _WHOLE_NUMBER.fullmatch(str(value))
    return int(match[1]) if match else None


def numbers_in(answer: Any) -> list[int]:
    """Return the numbers of an answer that is a whole number or a list of them, and otherwise an empty list."""
    numbers = []
    for item in answer if isinstance(answer, list) else [answer]:
        number = whole_number(item)
        if number is None:
            return []
        numbers.append(number)
    return numbers


class ChoiceNumbers:
    """Learns from the rows of one source what their numbers mean, and then turns an index into its letter."""

    def __init__(self, configured: str | None, earlier: "ChoiceNumbers | None" = None) -> None:
        """Start with the meaning in `data.choice_answer`, if `configured` has one.

        `earlier` has read the previous source, such as the training file. Its way of counting settles a doubt.
        """
        self._meaning: str | None = configured
        self._likely_first_number = 0
        if earlier and earlier._meaning == "index_from_1":
            self._likely_first_number = 1
        self._ruled_out: dict[str, str] = {}  # for each meaning, the first answer that does not fit it
        self._has_answers_in_words = False

    def observe(self, answer: Any, choices: Choices, where: str) -> None:
        """Rule out the meanings that this answer does not fit."""
        numbers = numbers_in(answer)
        if not numbers:
            text = str(answer).strip()
            if text in choices.texts and text not in choices.labels:
                self._has_answers_in_words = True
            return
        if _is_mask(numbers, choices):
            return
        if choices.first_number is not None:
            self._likely_first_number = choices.first_number
        for meaning in _MEANINGS:
            if meaning not in self._ruled_out and not all(_fits(meaning, number, choices) for number in numbers):
                self._ruled_out[meaning] = f"{answer!r} with {len(choices.texts)} choices ({where})"

    def resolve(self, answer: Any, choices: Choices, where: str) -> Any:
        """Return the label of the choice that an index names, or "A, C" for several. A value is returned as it is."""
        numbers = numbers_in(answer)
        if not numbers or self._meaning == "value":
            return answer
        if not choices.texts:
            if all(contains_text(choices.render(), str(number)) for number in numbers):
                return answer
            raise UserError(
                f"{where}: the answer {answer!r} may be an index, and it is not clear where each choice ends in "
                f"{choices.render()!r:.80}. Write the choices as a list, or set data.choice_answer=value."
            )
        if _is_mask(numbers, choices):
            return ", ".join(compress(choices.labels, numbers))
        if self._meaning is None:
            self.observe(answer, choices, where)
            self._meaning = self._decide(where)
        if self._meaning == "value":
            return answer
        if not all(_fits(self._meaning, number, choices) for number in numbers):
            raise UserError(
                f"{where}: the answer {answer!r} is not {_MEANINGS[self._meaning]} into {len(choices.texts)} choices. "
                f"{_ADVICE}"
            )
        return ", ".join(choices.labels[number - _FIRST_NUMBERS[self._meaning]] for number in numbers)

    def _decide(self, where: str) -> str:
        """Return the meaning that fits all the answers, or raise a `UserError` if none does or it is ambiguous."""
        possible = [meaning for meaning in _MEANINGS if meaning not in self._ruled_out]
        if len(possible) == 1:
            return possible[0]
        if not possible:
            reasons = "; ".join(f"{self._ruled_out[meaning]} is not {words}" for meaning, words in _MEANINGS.items())
            raise UserError(f"the answers do not name their choices in one way: {reasons}. Fix those rows. {_ADVICE}")
        if "value" in possible:
            if self._has_answers_in_words:
                return "value"
            meanings = " or ".join(_MEANINGS[meaning] for meaning in possible)
            raise UserError(f"{where}: the choices are numbers, and every answer could be {meanings}. {_ADVICE}")
        # Only a handful of rows can leave this open, since none of them has the first or the last number.
        meaning = f"index_from_{self._likely_first_number}"
        log.warning(
            "%s: no answer shows whether the choices are counted from 0 or from 1. Each is read as %s. %s",
            where,
            _MEANINGS[meaning],
            _ADVICE,
        )
        return meaning


def _is_mask(numbers: list[int], choices: Choices) -> bool:
    """Whether the answer has a 1 for each right choice and a 0 for each wrong one."""
    return len(numbers) == len(choices.texts) and set(numbers) == {0, 1}


def _fits(meaning: str, number: int, choices: Choices) -> bool:
    """Whether a number, read with this meaning, names one of the choices."""
    if meaning in _FIRST_NUMBERS:
        return 0 <= number - _FIRST_NUMBERS[meaning] < len(choices.texts)
    quantities = (_QUANTITY.fullmatch(text.replace(",", "")) for text in choices.texts)
    return any(match and int(match[1]) == number for match in quantities)
