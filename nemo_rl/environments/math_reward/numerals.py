"""Read a number in any usual notation, exactly."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction

MAGNITUDES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "lakh": 10**5,
    "million": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "trillion": 10**12,
    "百": 100,
    "千": 10**3,
    "万": 10**4,
    "亿": 10**8,
}

_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: value for value, word in enumerate(_BELOW_TWENTY.split())}
_NUMBER_WORDS |= {word: 20 + 10 * index for index, word in enumerate(_TENS.split())}

_DIGITS = r"(?:(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)|\d+)(?:\.\d*)?|\.\d+)"
_EXPONENT = r"[-+]? ?\d{1,4}"
_POWER_OF_TEN = rf"10 ?\^ ?(?:\{{ ?{_EXPONENT} ?\}}|\({_EXPONENT}\)|{_EXPONENT})"
_DECIMAL = re.compile(rf"({_DIGITS})(?:[eE]([-+]?\d{{1,4}})| ?(?:\\times|\\cdot|[x*]) ?({_POWER_OF_TEN}))?")
_FRACTION = re.compile(rf"\\frac ?(?:\{{ ?(-? ?{_DIGITS}) ?\}}|(\d)) ?(?:\{{ ?(-? ?{_DIGITS}) ?\}}|(\d))")
_QUOTIENT = re.compile(rf"({_DIGITS}) ?/ ?({_DIGITS})")
_MIXED = re.compile(r"(\d+)(?: ?(\\frac.*)| (?:and )?(\d+ ?/ ?\d+))")
_REPEATING = re.compile(r"(\d*)\.(\d*) ?\\(?:overline|bar) ?\{(\d+)\}")


@dataclass(frozen=True)
class Number:
    value: Fraction
    rounding: Fraction = Fraction(0)  # how far a long decimal may lie from the value that it was rounded from
    is_division: bool = False  # written like `84 / 2`, which is a sum still to be done

    def times(self, factor: Fraction | int) -> "Number":
        return replace(self, value=self.value * factor, rounding=abs(self.rounding * factor))

    def equals(self, other: "Number") -> bool:
        """Return whether the two are equal, or one is the other rounded to six decimals or more."""
        if self.value.denominator == 1 or other.value.denominator == 1:
            return self.value == other.value
        return abs(self.value - other.value) <= max(self.rounding, other.rounding)


def read_number(text: str) -> Number | None:
    """Return the number that all of `text` spells, or None if it is anything else."""
    text = text.strip()
    if re.fullmatch(r"\([^()]*\)|\{[^{}]*\}", text):
        if "," in text:  # `(4,250)` is a point
            return None
        text = text[1:-1].strip()
    number = _read_unsigned(re.sub(r"^[-+] ?", "", text))
    if number and text.startswith("-"):
        return number.times(-1)
    return number


def in_digits(text: str) -> str:
    """Rewrite the English number that `text` begins with, so that `twenty-one eggs` gives `21 eggs`."""
    words = re.sub(r"(?<=ty)-|(?<=hundred) and |(?<=thousand) and ", " ", text.lower()).split()
    sign = ""
    if words and words[0] in ("negative", "minus"):
        sign = "-"
        words = words[1:]
    total = 0
    group = 0  # the part below the next magnitude
    used = 0
    for word in words:
        value = _NUMBER_WORDS.get(word)
        if value is not None and (used == 0 or (value and _has_room(group, value, words[used - 1]))):
            group += value
        elif word == "hundred" and 0 < group < 100:
            group *= 100
        elif word in ("thousand", "million", "billion") and group and total % (1000 * MAGNITUDES[word]) == 0:
            total += group * MAGNITUDES[word]
            group = 0
        else:
            break
        used += 1
    # `three quarters` is seldom three coins, and `one of them` and `eighteen sixty` are not 1 and 18.
    if not used or any(word in _NUMBER_WORDS or word == "quarters" for word in words[used:]) or "of" in words[:2]:
        return text
    return " ".join([f"{sign}{total + group}", *words[used:]])


def _has_room(group: int, value: int, previous_word: str) -> bool:
    """Return whether a number word continues the number, as in `twenty one` but not in `one two`."""
    return previous_word in MAGNITUDES or (previous_word.endswith("ty") and group % 10 == 0 and value < 10)


def _read_unsigned(text: str) -> Number | None:
    if match := _DECIMAL.fullmatch(text):
        exponent = match[2] or (match[3] or "^0").partition("^")[2]
        return _decimal(match[1], exponent)
    if re.fullmatch(_POWER_OF_TEN, text):
        return _decimal("1", text.partition("^")[2])
    if match := _FRACTION.fullmatch(text):
        return _divide(match[1] or match[2], match[3] or match[4])
    if match := _QUOTIENT.fullmatch(text):
        number = _divide(match[1], match[2])
        return number and replace(number, is_division=number.value.denominator == 1 and match[2] != "1")
    if match := _MIXED.fullmatch(text):
        part = _read_unsigned(match[2] or match[3])
        if part and 0 < part.value < 1:
            return Number(int(match[1]) + part.value)
    if match := _REPEATING.fullmatch(text):
        whole, fixed, cycle = match.groups()
        repeated = Fraction(int(cycle), (10 ** len(cycle) - 1) * 10 ** len(fixed))
        return Number(Fraction(f"0{whole}.{fixed}0") + repeated)
    return None


def _decimal(digits: str, exponent: str) -> Number:
    exponent = re.sub(r"[ {}()]", "", exponent)
    decimal = Decimal(f"{re.sub('[, ]', '', digits)}e{exponent}")
    written = decimal.as_tuple()
    places = -int(written.exponent)
    if places >= 6 and len(written.digits) >= 4:
        return Number(Fraction(decimal), rounding=Fraction(1, 2 * 10**places))
    return Number(Fraction(decimal))


def _divide(numerator: str, denominator: str) -> Number | None:
    above = Fraction(Decimal(re.sub("[, ]", "", numerator)))
    below = Fraction(Decimal(re.sub("[, ]", "", denominator)))
    return Number(above / below) if below else None
