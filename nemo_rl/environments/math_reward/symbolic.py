"""Compare two formulas with math-verify, and close the paths by which it accepts unequal ones.

Its own `parse` drops units that are variables, ignores letter case and falls back on a part of the text, so we call
the parser beneath it. Its `verify` rounds, so a formula must also have the right values.
"""

import logging
import random
import re
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig, normalize_latex
from math_verify import verify
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational
from sympy.logic.boolalg import BooleanAtom

# Its timeouts are alarms, which work only on the main thread. The reward pool kills instead, so it need not warn.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_DIGITS = 50
_TOLERANCE = sympy.Float("1e-40")
_ONLY_REPAIRS = NormalizationConfig(basic_latex=False, malformed_operators=True, boxed="none")
_MIXED_NUMBER = re.compile(r"(?<![\w.^])(\d+) ?(\\frac ?\{ ?\d+ ?\} ?\{ ?\d+ ?\})")
_DEGREES = re.compile(r"(\d+(?:\.\d+)?) ?°")
# The parser skips primes, bases and transposes, divides at a colon, and takes a determinant's bars for absolute values.
_MISREAD = re.compile(r"['\":°]|\| ?\\begin|\d ?_|\d \d|\^ ?\{? ?T|!!|\\[lc]?dots|\.\.|\\approx|\\equiv|[^ -~]")
# It reads a word as a product of its letters, so that `east` would equal `seat`.
_WORD = re.compile(r"(?<![\\a-zA-Z{])(?<!\{ )(?:[a-zA-Z]{4}|(?:or|and|not|no|if|is|for|to|of|yes)\b)")
# An integral or a limit is what a question asks to work out, so we never work it out for a response.
_LEFT_AS_WRITTEN = (AppliedUndef, sympy.Sum, sympy.Product, sympy.Integral, sympy.Limit, sympy.Derivative)
_MAX_EXPONENT = 100_000
_MAX_DEPTH = 12  # of brackets; the parser's time grows quickly with it


class _Parser(_Latex2Sympy):
    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Any:
        """Multiply adjacent factors. The base class takes `2(3)` for a mixed number, and adds them."""
        factors = [self.convert_postfix(factor) for factor in arr[i:]]
        if len(factors) == 1:
            return factors[0]
        if all(isinstance(factor, sympy.Expr) and not factor.is_Matrix for factor in factors):
            return sympy.Mul(*factors, evaluate=False)
        return super().convert_postfix_list(arr, i)


def equivalent(right: str, stated: str, factor: Fraction = Fraction(1)) -> bool:
    """Return whether the `stated` formula, times `factor`, is the same expression, relation or matrix as `right`."""
    first = _parse(right)
    second = _parse(stated)
    if first is None or second is None:
        return False
    try:
        if factor != 1:
            second = second * sympy.Rational(factor.numerator, factor.denominator)
        return _same(first, second)
    except Exception:  # SymPy raises errors of every type on nonsense, and nonsense is a wrong answer
        return False


def is_solved_by(inequality: str, intervals: str) -> bool:
    """Return whether an inequality in one variable, such as `x > 1`, describes exactly these intervals."""
    relation = _parse(inequality)
    numbers = _parse(intervals)
    if not isinstance(relation, Relational | sympy.And) or not isinstance(numbers, sympy.Set):
        return False
    try:
        parts = relation.args if isinstance(relation, sympy.And) else [relation]
        is_solved = all(part.lhs.is_Symbol or part.rhs.is_Symbol for part in parts)
        return is_solved and bool(relation.as_set() == numbers.doit())
    except Exception:
        return False


def value_of(formula: str) -> Fraction | None:
    """Return a constant formula's value to 50 digits, or None if it is not a real number of a usual size."""
    expression = _parse(formula)
    if not isinstance(expression, sympy.Expr) or expression.free_symbols:
        return None
    try:
        value = expression.evalf(_DIGITS)
    except Exception:
        return None
    if not value.is_Float or not sympy.Float("1e-1000") < abs(value) < sympy.Float("1e1000"):
        return None
    return Fraction(str(value))


@lru_cache(maxsize=1024)  # every response to a prompt is compared with the same right answer
def _parse(formula: str) -> Any:
    formula = _DEGREES.sub(r"(\\frac{\1\\pi}{180})", formula)
    formula = re.sub(r"([_^])(\d) ", r"\1{\2} ", formula)
    if _MISREAD.search(formula) or _WORD.search(formula) or _depth(formula) > _MAX_DEPTH:
        return None
    formula = _MIXED_NUMBER.sub(r"(\1 + \2)", formula)
    # These are variables, but the parser takes them for a function, the imaginary unit and an exponent.
    formula = re.sub(r"\\([gG]amma)|(?<!\\)(I|E(?=_))", r"\\hat{\1\2}", formula)
    parser = _Parser(is_real=True, config=ConversionConfig(lowercase_symbols=False))
    try:
        parsed = parser.parse(normalize_latex(formula, _ONLY_REPAIRS))
        if _is_too_large(parsed):
            return None
        replacements = {number: sympy.Rational(str(number)) for number in parsed.atoms(sympy.Float)}
        replacements |= {part: sympy.Symbol(str(part), real=True) for part in parsed.atoms(*_LEFT_AS_WRITTEN)}
        replacements[sympy.Symbol("i", real=True)] = sympy.I
        parsed = parsed.xreplace(replacements)
    except Exception:  # the parser raises plain `Exception`
        return None
    # All false equations, and all undefined values, would equal each other.
    if isinstance(parsed, BooleanAtom) or parsed.has(sympy.nan, sympy.zoo):
        return None
    return parsed


def _depth(formula: str) -> int:
    steps = (1 if bracket in "([{" else -1 for bracket in re.findall(r"[(\[{}\])]", formula))
    return max(accumulate(steps), default=0)


def _is_too_large(parsed: Any) -> bool:
    """Return whether working out a power or a factorial would take all our time and memory."""
    for part in sympy.postorder_traversal(parsed):  # inner ones first, so that evaluating an exponent is safe
        if isinstance(part, sympy.Pow | sympy.exp | sympy.factorial):
            exponent = part.args[-1]
            if exponent.is_number and abs(exponent.evalf(3)) > _MAX_EXPONENT:
                return True
    return False


def _same(right: Any, stated: Any) -> bool:
    if right == stated:
        return True
    if isinstance(right, sympy.MatrixBase | sympy.MatrixExpr):
        right = right.doit()
        stated = stated.doit()
        return right.shape == stated.shape and all(map(_same, right, stated))
    if isinstance(right, sympy.And) and isinstance(stated, sympy.And):
        if len(right.args) != len(stated.args):
            return False
        return all(any(_same(wanted, part) for part in stated.args) for wanted in right.args)
    if isinstance(right, Relational) and isinstance(stated, Relational):
        return _same_relation(right, stated)
    if isinstance(right, sympy.Expr) and isinstance(stated, sympy.Expr):
        return _same_values(right, stated) and verify(right.doit(), stated.doit(), timeout_seconds=None)
    return False


def _same_relation(right: Any, stated: Any) -> bool:
    """Return whether one relation is a multiple of the other. math-verify equates any two that it cannot solve."""
    if right.rel_op != stated.rel_op:
        stated = stated.reversed
    if right.rel_op != stated.rel_op:
        return False
    if _is_solved(right) and not _is_solved(stated):  # `2x = 10` only repeats the question
        return False
    wanted = (right.lhs - right.rhs).doit()
    found = (stated.lhs - stated.rhs).doit()
    ratio = sympy.cancel(wanted / found)
    if wanted.is_number or not ratio.is_number or not ratio.is_finite or ratio.is_zero:
        return False
    return right.rel_op in ("==", "!=") or bool(ratio > 0)


def _is_solved(relation: Any) -> bool:
    sides = (relation.lhs, relation.rhs)
    return any(side.is_Symbol for side in sides) and any(side.is_number for side in sides)


def _same_values(right: Any, stated: Any) -> bool:
    """Return whether two expressions agree at a random point. Most wrong answers end here, before any algebra."""
    right = right.doit()
    stated = stated.doit()
    if right == stated:
        return True
    if right.is_Rational and stated.is_Rational:
        return False
    generator = random.Random(0)
    symbols = sorted(right.free_symbols | stated.free_symbols, key=str)
    point = {symbol: sympy.Float(generator.uniform(1, 2), 2 * _DIGITS) for symbol in symbols}
    wanted = right.xreplace(point).evalf(_DIGITS)
    found = stated.xreplace(point).evalf(_DIGITS)
    return bool(wanted.is_finite and abs(wanted - found) <= _TOLERANCE * abs(wanted))
