"""Split a value from the magnitude, the unit and the noun that follow it."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction

from nemo_rl.environments.math_reward import vocabulary
from nemo_rl.environments.math_reward.numerals import MAGNITUDES, Number, in_digits, read_number
from nemo_rl.environments.math_reward.units import Unit, conversion, could_be_variables, read_unit

_CURRENCY = re.compile(r"^([-+]?) ?([$€£¥₹]) ?")
_MAGNITUDE = re.compile(rf" ?({'|'.join(MAGNITUDES)})s?(?![a-z米克])", re.IGNORECASE)
_END_OF_VALUE = re.compile(r"(?:[\d})\]!]|\\pi|\d[a-z](?= ))(?= ?(?:[^\W\d_]|[%°$€£¢(]|/[a-z]{3}|\\(?:mu|Omega|AA)\b))")
_ONLY_WORDS = re.compile(r"(?:[^\W\d_]|[ '.,/()]|(?<=\w)-(?=\w))*")
_WORD = re.compile(r"[^\W\d_]+")
_PERCENT = read_unit("%")[0]


@dataclass(frozen=True)
class Quantity:
    """A value and what it measures: `$2.5 million`, `12 m/s`, `18 eggs`, or a bare number or formula."""

    formula: str
    magnitude: Fraction = Fraction(1)
    unit: Unit | None = None
    nouns: frozenset[str] = frozenset()  # the stems of the words that name what is counted

    @property
    def number(self) -> Number | None:
        """The value with its magnitude, if it is written as a plain number."""
        number = read_number(self.formula)
        return number and number.times(self.magnitude)

    def factors_to(self, right: "Quantity") -> list[Fraction]:
        """Return each factor that may turn this value into the `right` one's unit. Conflicting units have none."""
        if not (self.nouns <= right.nouns or right.nouns <= self.nouns):  # `red balls` are not `blue balls`
            return []
        if self.unit and right.unit:
            factor = conversion(self.unit, right.unit)
            return [factor] if factor else []
        if (self.nouns or self.unit) and (right.nouns or right.unit) and not self.nouns & right.nouns:
            return []
        # Data sets write 50% both as 50 and as 0.5.
        if self.unit == _PERCENT:
            if right.number and abs(right.number.value) < 1:  # 0.5 is a share far more often than it is 0.5%
                return [Fraction(1, 100)]
            return [Fraction(1), Fraction(1, 100)]
        if right.unit == _PERCENT:
            return [Fraction(1), Fraction(100)]
        return [Fraction(1)]


def read_quantity(text: str) -> Quantity:
    """Read normalized text. Whatever is not known to be a magnitude, a unit or a noun stays in the formula."""
    text = in_digits(text.strip())
    currency = None
    if match := _CURRENCY.match(text):
        currency, _ = read_unit(match[2])
        text = match[1] + text[match.end() :]
    quantity = _read_sum_of_units(text) or _read_single(text)
    if not currency:
        return quantity
    if quantity.unit not in (None, currency):  # `$5 m` is not a length
        return Quantity(text)
    return replace(quantity, unit=currency)


def _read_single(text: str) -> Quantity:
    for match in _END_OF_VALUE.finditer(text):
        if quantity := _with_ending(text[: match.end()], text[match.end() :]):
            return quantity
    return Quantity(text)


def _read_sum_of_units(text: str) -> Quantity | None:
    """Read a quantity like `2 hours 30 minutes`, whose units get smaller, in its first unit."""
    parts = re.split(r"(?<=[a-z\u4e00-\u9fff])(?:,? and |,? |(?<![a-z]))(?=\d)", text)
    if not 1 < len(parts) <= 4 or text.startswith("-"):
        return None
    quantities = [_read_single(part) for part in parts]
    first_unit = quantities[0].unit
    total = Fraction(0)
    previous_factor = None
    for quantity in quantities:
        number = quantity.number
        factor = first_unit and quantity.unit and conversion(quantity.unit, first_unit)
        if not number or not factor or (previous_factor and factor >= previous_factor):
            return None
        total += number.value * factor
        previous_factor = factor
    return Quantity(rf"\frac{{{total.numerator}}}{{{total.denominator}}}", unit=first_unit)


def _with_ending(formula: str, ending: str) -> Quantity | None:
    """Return the quantity, if all of `ending` is a magnitude, a unit and harmless words."""
    touches_value = not ending.startswith(" ")
    is_number = read_number(formula) is not None
    if re.fullmatch(r" ?\([^()]*\)", ending) and not touches_value and is_number:  # `12 (plums)`
        ending = " " + ending.strip(" ()")
    magnitude = Fraction(1)
    while match := _MAGNITUDE.match(ending):
        magnitude *= MAGNITUDES[match[1].lower()]
        ending = ending[match.end() :]
    unit, words = read_unit(ending)
    if unit and touches_value and could_be_variables(ending.removesuffix(words)):
        return None
    if unit and not is_number and could_be_variables(ending.strip()):  # `\frac{k}{2} m`, `2\pi m`
        return None
    if not _are_harmless(words, after_unit=unit is not None):
        return None
    return Quantity(formula, magnitude, unit, _nouns(words))


def _are_harmless(words: str, *, after_unit: bool) -> bool:
    """Return whether these words after a value leave it as it is."""
    if not words.strip():
        return True
    if not _ONLY_WORDS.fullmatch(words) or vocabulary.QUALIFIES.search(words) or vocabulary.DOUBT.search(words):
        return False
    if not after_unit and vocabulary.CHANGES_WHAT_PRECEDES.match(words.lstrip(" (")):
        return False
    first = _WORD.search(words)
    if not first:
        return False
    if not first[0].isascii():
        return not re.match(r"[\u0370-\u03ff](?!\w\w)", first[0])  # a Greek letter is a variable
    if words[0] not in " /" and not after_unit:
        return bool(re.match(r"(?:st|nd|rd|th)\b", words))
    if re.match(r" (?:a |[a-zT]{1,2}-|[A-Z]{2} )[a-z]{3}", words):  # `5 a day`, `5 yo-yos`, `5 TV sets`
        return True
    return vocabulary.is_word(first[0])


def _nouns(words: str) -> frozenset[str]:
    found = _WORD.findall(words.lower())
    if not found or (vocabulary.NOT_A_NOUN.fullmatch(found[0]) and found[0] not in ("more", "fewer", "total")):
        return frozenset()
    nouns = (word for word in found if not vocabulary.NOT_A_NOUN.fullmatch(word))
    return frozenset(re.sub(r"(?:ie|e|y)?s?$", "", noun, count=1) for noun in nouns)
