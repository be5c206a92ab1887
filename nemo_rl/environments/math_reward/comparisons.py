"""The kinds of right answer. Each knows which statements give it."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction

from nemo_rl.environments.math_reward import dates, prose, vocabulary
from nemo_rl.environments.math_reward.extraction import Statement, final_statements, without_frame
from nemo_rl.environments.math_reward.notation import same_spelling
from nemo_rl.environments.math_reward.numerals import read_number
from nemo_rl.environments.math_reward.values import same_value

_CHOICE = re.compile(
    r"(?:(?i:option|choice|letter):? )?[(\[]? ?([A-Ja-j]) ?(?:[)\]:.]|$|,| - (?=\D\D)| (?=because|since|is\b|\(\w\w))"
)
_CHOICE_IN_TEXT = re.compile(
    r"\([A-J]\)|\b[A-J][):]|\b(?i:or|and|option|choice) \(?[A-J]\b|^\W*[A-Ja-j](?:\W*$|,)"
    r"|(?:,|\bis|'s|choose) [A-J]$|\b[A-J] is (?:also|right|correct)"
)
_REJECTS_CHOICE = re.compile(
    r"\W*(?:or|and|but|no wait|no,|wait|cannot|can't|is not|isn't|is wrong|is incorrect)\W", re.IGNORECASE
)
_OPTION_LABEL = re.compile(r"^\([A-E]\) ")  # contests box `(C) 40` where the answer is 40
_RATIO = re.compile(r"\d+(?:\.\d+)?(?: ?(?::| to ) ?\d+(?:\.\d+)?)+")
_REMAINDER = re.compile(r"(\d+),? ?(?:R|r|rem\.?|(?:with )?(?:an? )?remainder(?: of)?|余) ?(\d+)")
_SYNONYMS = {"true": "yes", "false": "no"}


class RightAnswer(ABC):
    """A right answer of one kind."""

    @property
    def has_digits(self) -> bool:
        """Whether a sentence that states it must hold a digit."""
        return True

    def is_given_by(self, content: str) -> bool:
        """Return whether this is the final answer of a response."""
        statements = final_statements(content, expect_digits=self.has_digits)
        return bool(statements) and all(self.is_stated_by(statement) for statement in statements)

    @abstractmethod
    def is_stated_by(self, statement: Statement) -> bool:
        """Return whether the statement gives this answer and no other."""


@dataclass(frozen=True)
class Passage:
    """Free text of any length, which a response gives by repeating it and saying nothing else."""

    text: str

    def is_given_by(self, content: str) -> bool:
        return self.text.split() in (content.split(), without_frame(content).split())


@dataclass(frozen=True)
class Mathematics(RightAnswer):
    """A number, a quantity or an expression, or an equation, list, tuple, interval or set of them."""

    text: str

    @property
    def has_digits(self) -> bool:
        return bool(re.search(r"\d", self.text))

    def is_stated_by(self, statement: Statement) -> bool:
        if same_spelling(self.text, statement.text):
            return True
        if statement.place == "box" and same_value(self.text, _OPTION_LABEL.sub("", statement.text)):
            return True
        alternatives = prose.alternatives(statement)
        phrases = [prose.value_phrase(alternative) for alternative in alternatives]
        if all(same_value(self.text, phrase) for phrase in phrases):
            return True
        return len(phrases) > 1 and same_value(self.text, ", ".join(phrases))  # `x = 1 or x = 2` for a list


@dataclass(frozen=True)
class Choice(RightAnswer):
    """The letter of the right option, or the letters of several."""

    letters: str

    @property
    def has_digits(self) -> bool:
        return False

    def is_stated_by(self, statement: Statement) -> bool:
        text = statement.text
        if len(self.letters) > 1:
            return re.sub(r"\band\b|[ ,;()]", "", text) == self.letters
        if statement.place == "end" and not re.fullmatch(r".*[A-J]\)? is (?:correct|right)", text):
            text = _after_copula(text)
        if statement.place == "box":
            text = re.sub(r"^([A-J]) (?=[a-zA-Z]{3})", r"\1) ", text)  # in a sentence, `A dog` is no choice
        match = _CHOICE.match(text)
        if not match or match[1].upper() != self.letters:
            return False
        option_text = text[match.end() :]
        if _REJECTS_CHOICE.match(option_text):
            return False
        return not _CHOICE_IN_TEXT.search(option_text)


@dataclass(frozen=True)
class Words(RightAnswer):
    """A word, a name or a phrase, including yes and no. Letter case and a leading article do not matter."""

    text: str

    @property
    def has_digits(self) -> bool:
        return False

    def is_stated_by(self, statement: Statement) -> bool:
        readings = [statement.text]
        if statement.place != "box":
            readings.append(prose.first_clause(statement.text))
        if statement.place == "end":
            readings.append(_after_copula(statement.text))
        return any(same_spelling(_plain_words(self.text), _plain_words(reading)) for reading in readings)


@dataclass(frozen=True)
class CalendarDate(RightAnswer):
    date: dates.Date

    def is_stated_by(self, statement: Statement) -> bool:
        found = dates.find_date(statement.text)
        return found is not None and found[0] == self.date and _stands_alone(found[1], statement)


@dataclass(frozen=True)
class TimeOfDay(RightAnswer):
    """A time such as `10:30`. That might also be a ratio, so only those very terms give it."""

    time: dates.Time

    def is_stated_by(self, statement: Statement) -> bool:
        found = dates.find_time(statement.text)
        if found is None or not _stands_alone(found[1], statement):
            return False
        stated = found[0]
        if (stated.minute, stated.second) != (self.time.minute, self.time.second):
            return False
        if self.time.half_is_known:
            return stated.half_is_known and stated.hour == self.time.hour
        return int(found[1]["hour"]) == self.time.hour


@dataclass(frozen=True)
class Ratio(RightAnswer):
    terms: tuple[Fraction, ...]

    @classmethod
    def read(cls, text: str) -> "Ratio | None":
        if not _RATIO.fullmatch(text):
            return None
        return cls(tuple(Fraction(term.strip()) for term in re.split(":|to", text)))

    def is_stated_by(self, statement: Statement) -> bool:
        if match := _RATIO.search(statement.text):
            stated = Ratio.read(match[0])
            return stated is not None and self._is_proportional(stated.terms) and _stands_alone(match, statement)
        phrase = prose.value_phrase(statement)
        fraction = read_number(phrase) if re.search(r"/|\\frac", phrase) else None
        return fraction is not None and self._is_proportional((fraction.value, Fraction(1)))

    def _is_proportional(self, terms: tuple[Fraction, ...]) -> bool:
        if len(terms) != len(self.terms) or not all(self.terms) or not all(terms):
            return terms == self.terms
        return len({stated / right for stated, right in zip(terms, self.terms, strict=True)}) == 1


@dataclass(frozen=True)
class Remainder(RightAnswer):
    """The result of a division with a remainder, such as `7 R 2`."""

    quotient: int
    remainder: int

    @classmethod
    def read(cls, text: str) -> "Remainder | None":
        match = _REMAINDER.fullmatch(text)
        return cls(int(match[1]), int(match[2])) if match else None

    def is_stated_by(self, statement: Statement) -> bool:
        match = _REMAINDER.search(statement.text)
        return match is not None and Remainder.read(match[0]) == self and _stands_alone(match, statement)


def _stands_alone(match: re.Match[str], statement: Statement) -> bool:
    """Return whether what was found is the statement's only value, and no word around it changes it."""
    before = statement.text[: match.start()]
    after = statement.text[match.end() :]
    if statement.place != "box":
        before = re.split(r"(?<![<>!])= |\bis (?=$)", before)[-1] if " or " not in before else before
        after = re.split(r",? (?:because|since)\b", after)[0]
    if re.search(r"\d|[-+<>/\\^]|!=|\b(?:before|after|until|past|from)\W*$", before) or re.search(r"[\d+/\\^]", after):
        return False
    if vocabulary.DENIES_WHAT_FOLLOWS.search(before) or vocabulary.CHANGES_WHAT_FOLLOWS.search(before):
        return False
    if re.match(r"[a-zA-Z]", after) or vocabulary.CHANGES_WHAT_PRECEDES.match(after.lstrip()):
        return False
    return not vocabulary.QUALIFIES.search(after) and not vocabulary.DOUBT.search(statement.text)


def _after_copula(sentence: str) -> str:
    """Return what a closing sentence like `The correct option is C` says that something is."""
    parts = re.split(r"\bis:? ", sentence)
    if len(parts) != 2 or re.search(
        r"\b(?:wrong|incorrect|not|neither|none|if|least likely|eliminated?)\b", parts[0], re.IGNORECASE
    ):
        return sentence
    return parts[1]


def _plain_words(text: str) -> str:
    text = text.casefold().strip(" \"'*.")
    text = re.sub(r"^(?:the|an?) (?=\w\w)", "", text)
    return _SYNONYMS.get(text, text)
