"""Compare mathematical answers: numbers, quantities and formulas, alone or in equations, lists, tuples and sets."""

import re
from fractions import Fraction

from nemo_rl.environments.math_reward import symbolic
from nemo_rl.environments.math_reward.notation import same_spelling
from nemo_rl.environments.math_reward.numerals import Number, read_number
from nemo_rl.environments.math_reward.quantities import Quantity, read_quantity

_COMMA = r",? (?:and|or) (?![a-zA-Z]{3})|[,;]"
_EQUALS = r"(?<![<>!])=|\\approx"
_UNION = r"\\cup| or "
_MEMBER = re.compile(r"^(\\?[a-zA-Z]+) ?\\in(?![a-z])")
_INEQUALITY = re.compile(r"[<>]|!=|=/=|\\(?:[lgn]e|[lg]t|not)(?![a-z])")
_THOUSANDS = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?![\d]|,\d)")
_NAME = re.compile(
    r"(?:\\angle|\\triangle)?[ a-zA-Z]+|\|[ A-Z]+\||\\?[a-zA-Z]+ ?(?:_ ?(?:\w|\{[^{}]*\}))?'* ?(?:\([^()]*\))?"
)
# Commands, subscripts, words, and an `x` that means times.
_NOT_VARIABLES = re.compile(r"\\[a-zA-Z]+|_ ?(?:\w|\{[^{}]*\})|[a-zA-Z]{3,}|(?<=[\d)])x(?=\d)|\bx (?=[\d($])")
_ARITHMETIC = re.compile(r"(?:[-+*/x()\d .,]|\\times|\\cdot|\\div)+")
_MAX_DEPTH = 4  # of brackets within brackets; it bounds the work of matching unordered items


def same_value(right: str, stated: str, depth: int = 0) -> bool:
    """Return whether the `stated` mathematics gives the `right` answer. Both texts are normalized."""
    right = right.strip()
    stated = stated.strip()
    if not right or not stated or depth > _MAX_DEPTH:
        return False
    if same_spelling(right, stated):
        return True
    if member := _MEMBER.match(right):
        stated_member = _MEMBER.match(stated)
        if stated_member and stated_member[1] != member[1]:
            return False
        return same_value(right[member.end() :], stated, depth + 1)
    if _INEQUALITY.search(right) and {*re.findall(r" (and|or) ", f"{right} {stated}")} == {"and", "or"}:
        return False
    if _is_union(right) and _is_union(stated):
        return _same_list(_split(right, _UNION), _split(_MEMBER.sub("", stated), _UNION), depth)
    if len(_items(right)) > 1 or _is_set(right):
        if _names_coordinates(right) and _entries(stated):
            stated = stated[1:-1]
        return _same_list(_items(right), _items(stated), depth)
    if len(_split(right, _EQUALS)) > 1:
        return _same_equation(right, stated, depth)
    if _entries(right) and _names_coordinates(stated):
        stated = f"({stated})"
    return any(_same_object(right, result, depth) for result in _results(stated))


def _is_union(text: str) -> bool:
    """Return whether this is several ranges, as a union of intervals or as `x < 1 or x > 2`."""
    parts = _split(text, _UNION)
    if r"\cup" in text:
        return len(parts) > 1 and "=" not in text
    return len(parts) > 1 and all(_INEQUALITY.search(part) for part in parts)


def _names_coordinates(text: str) -> bool:
    """Return whether this is a point like `x = 1, y = 2`, whose variables are in alphabetical order."""
    items = _items(text)
    names = [_split(item, _EQUALS)[0] for item in items if "=" in item]
    return len(names) == len(items) > 1 and names == sorted(set(names))


def _same_list(right: list[str], stated: list[str], depth: int) -> bool:
    if len(right) != len(stated):
        return False
    names = {_split(item, _EQUALS)[0] for item in right if "=" in item}
    if len(names) > 1 and not all("=" in item for item in stated):  # only the order says which value is whose
        return all(same_value(wanted, item, depth + 1) for wanted, item in zip(right, stated, strict=True))
    unused = list(stated)
    for wanted in right:
        partner = next((item for item in unused if same_value(wanted, item, depth + 1)), None)
        if partner is None:
            return False
        unused.remove(partner)
    return True


def _same_equation(right: str, stated: str, depth: int) -> bool:
    name, *steps, value = _split(right, _EQUALS)
    sides = _split(stated, _EQUALS)
    if steps and len(sides) == len(steps) + 2:
        return all(same_value(*pair, depth + 1) for pair in zip([name, *steps, value], sides, strict=True))
    # Only steps that repeat the value may be left out. Others, as in `a = b = 5`, are a part of the answer.
    results = _results(right) or [value]
    if not all(step in results or symbolic.equivalent(step, value) for step in steps):
        return False
    if _NAME.fullmatch(name) or _entries(name):
        is_named_alike = len(sides) == 1 or same_spelling(name, sides[0])
        if is_named_alike and any(same_value(result, stated, depth + 1) for result in results):
            return True
    return symbolic.equivalent(right, stated)


def _results(text: str) -> list[str]:
    r"""Return the value that a chain like `x = 28 + 29 = 57` arrives at, and its exact form if it ends in `\approx`."""
    if len(_items(text)) > 1 and not _is_set(text):
        return []
    sides = [side for side in _split(text, rf"{_EQUALS}|\\in(?![a-z])") if side]
    if len(sides) < 2:
        return [] if text.endswith("=") else [text.removeprefix(r"\approx").removeprefix("=").strip()]
    if text.endswith("=") or _INEQUALITY.search(text) or _is_unsolved(sides[0]):
        return []
    if any(re.search(r"\d[ \\]*[a-zA-Z]$", side) for side in sides[1:-1]):  # `x = 2 y = 3` is two equations
        return []
    before = read_quantity(sides[-2])
    last = read_quantity(sides[-1])
    if r"\approx" in text and _is_rounded(before, last):
        return [sides[-1], sides[-2]]
    are_plain_numbers = before.unit == last.unit and "/" not in sides[-2]
    if are_plain_numbers and before.number and last.number and not before.number.equals(last.number):  # `7 = 8`
        return []
    return [sides[-1]]


def _is_unsolved(left_side: str) -> bool:
    """Return whether this side of an equation mixes numbers and variables, as in `2x = 10`."""
    if _NAME.fullmatch(left_side):
        return False
    symbols = _NOT_VARIABLES.sub("", left_side)
    return bool(re.search(r"\d", symbols) and re.search(r"(?<![a-zA-Z])[a-zA-Z](?![a-zA-Z])", symbols))


def _is_rounded(exact: Quantity, decimal: Quantity) -> bool:
    """Return whether a fraction or a formula, to as many places as `decimal` has, is that decimal."""
    match = re.fullmatch(r"-?\d+\.(\d+)", decimal.formula)
    if not match or re.fullmatch(r"[-\d.,]+", exact.formula):
        return False
    value = exact.number.value if exact.number else symbolic.value_of(exact.formula)
    return value is not None and abs(value - Fraction(match[0])) < Fraction(1, 10 ** len(match[1]))


def _same_object(right: str, stated: str, depth: int) -> bool:
    if same_spelling(right, stated):
        return True
    if _INEQUALITY.search(right) and not _INEQUALITY.search(stated):
        return symbolic.is_solved_by(right, stated)
    if _INEQUALITY.search(stated) and not _INEQUALITY.search(right):
        return symbolic.is_solved_by(stated, right)
    if len(intervals := _split(right, r"\\cup")) > 1:
        return _same_list(intervals, _split(stated, r"\\cup"), depth)
    if entries := _entries(right):
        stated_entries = _entries(stated)
        if (right[0], right[-1], len(entries)) != (stated[0], stated[-1], len(stated_entries)):
            return False
        return all(same_value(*pair, depth + 1) for pair in zip(entries, stated_entries, strict=True))
    if _entries(stated):
        return False
    wanted = read_quantity(right)
    if wanted.unit:  # where a length is wanted, `12m` is no product
        spaced = read_quantity(re.sub(r"(?<=\d)(?=[a-zA-Z]{1,2}(?:\^.*)?$)", " ", stated))
        if spaced.unit:
            return _same_quantity(wanted, spaced)
    return _same_quantity(wanted, read_quantity(stated))


def _same_quantity(right: Quantity, stated: Quantity) -> bool:
    return any(_same_amount(right, stated, factor) for factor in stated.factors_to(right))


def _same_amount(right: Quantity, stated: Quantity, factor: Fraction) -> bool:
    wanted = right.number
    found = stated.number
    if wanted and found:
        if found.is_division and not wanted.is_division:
            return False
        return wanted.equals(found.times(factor))
    # Paying `28 + 29` for 57 would teach a policy to repeat the question.
    if wanted and _ARITHMETIC.fullmatch(stated.formula):
        return False
    if wanted and wanted.rounding:
        value = symbolic.value_of(stated.formula)
        return value is not None and wanted.equals(Number(value * stated.magnitude * factor))
    if found and found.rounding:
        value = symbolic.value_of(right.formula)
        return value is not None and found.times(factor).equals(Number(value * right.magnitude))
    factor *= stated.magnitude / right.magnitude
    if factor == 1 and same_spelling(right.formula, stated.formula):
        return True
    return symbolic.equivalent(_in_latex(right.formula), _in_latex(stated.formula), factor)


def _in_latex(formula: str) -> str:
    """Spell a plain number so that the LaTeX parser reads it as we do."""
    number = read_number(formula)
    if number is None or max(abs(number.value.numerator), number.value.denominator) > 10**1000:
        return formula
    return rf"\frac{{{number.value.numerator}}}{{{number.value.denominator}}}"


def _items(text: str) -> list[str]:
    r"""Return the items of a bare list or of a set. An item with one `\pm` counts as two."""
    if _is_set(text):
        parts = _split(text.removeprefix("\\").removesuffix("}").removesuffix("\\")[1:], _COMMA)
    else:
        parts = _split(_THOUSANDS.sub(lambda number: number[0].replace(",", "\0"), text), _COMMA)
    if len(parts) > 1 and read_quantity(text).number:  # `2 hours and 30 minutes`
        return [text]
    items = []
    for part in parts:
        item = part.replace("\0", ",")
        if item.count(r"\pm") == 1:
            items += [item.replace(r"\pm", "+"), item.replace(r"\pm", "-")]
        else:
            items.append(item)
    return items


def _is_set(text: str) -> bool:
    return bool(re.fullmatch(r"\\\{.*\\\}|\{.*,.*\}", text)) and _is_one_group(text)


def _entries(text: str) -> list[str]:
    """Return the entries of a tuple or an interval, or nothing for other text."""
    if not re.fullmatch(r"[(\[].*[)\]]", text) or not _is_one_group(text):
        return []
    entries = _split(text[1:-1], "[,;]")
    return entries if len(entries) > 1 else []


def _is_one_group(text: str) -> bool:
    """Return whether the first bracket stays open until the last character."""
    depth = 0
    for bracket in re.finditer(r"[(\[{}\])]", text):
        depth += 1 if bracket[0] in "([{" else -1
        if depth == 0:
            return bracket.end() == len(text)
    return False


def _split(text: str, separator: str) -> list[str]:
    """Split at each separator that is outside all brackets."""
    parts = []
    start = 0
    depth = 0
    for match in re.finditer(rf"(?P<open>[(\[{{])|(?P<close>[)\]}}])|{separator}", text):
        if match["open"]:
            depth += 1
        elif match["close"]:
            depth -= 1
        elif depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]
