"""Rewrite Markdown, LaTeX and Unicode into one notation, without changing what the text means."""

import re
import unicodedata

_FUNCTIONS = r"sqrt|(?:arc)?(?:sin|cos|tan|cot)h?|csc|ln|log|exp"

_MARKUP = re.compile(r"<<[^<>]*>>|</\w+>|<\|\w+\|>|<\w{3,}>|\*\*|__|`|[\u2705\u2713\u2714\U0001f300-\U0001faff]")
# Pandoc's rule tells `$x$` from two prices: no space inside either dollar sign, and no digit after the second.
_MATH_SPAN = re.compile(
    r"\$\$([^$]+)\$\$|^\$([^$]+)\$$|(?<!\\)\$(?!\s)([^$]+)(?<![\s\\])\$(?!\d)|(?<!\\)\\[(\[](.+?)\\[)\]]"
)
_TEXT = re.compile(
    r"\\(?:text(?:rm|bf|it|sf|tt|normal)?|math(?:rm|bf|it)|boldsymbol|underline|(?:text)?color\{\w+\}|mbox|operatorname)\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
)
_UNIT_IN_TEXT = r"\\(?:text|mathrm)\{[^{}]*\}(?:\^\d)?"
_FRACTION_OF_UNITS = re.compile(rf"(?<=\d)[ ,\\]*\\[dt]?frac\{{({_UNIT_IN_TEXT})\}}\{{({_UNIT_IN_TEXT})\}}")
_SHORT_WORDS = r"(?:and|or|to|by|of|is|in|if|R) |(?:[b-df-hj-np-tw][aeiou][bdgmnprstwxy]|egg)\b"
_VARIABLES_AFTER_DIGIT = re.compile(rf"(?<=\d) +(?!{_SHORT_WORDS})(?=[a-zA-Z]{{1,3}}\b)")
_SUPERSCRIPTS = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")

_CHARACTERS = {
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    "\N{MULTIPLICATION SIGN}": r"\times ",
    "\N{GREEK SMALL LETTER MU}": "µ",
    "\N{IDEOGRAPHIC FULL STOP}": ". ",
    "\N{IDEOGRAPHIC COMMA}": ", ",
    "\N{FULLWIDTH COMMA}": ", ",
    "\N{UNION}": r"\cup ",
    "·": r"\cdot ",
    "÷": r"\div ",
    "π": r"\pi ",
    "∞": r"\infty ",
    "±": r"\pm ",
    "≤": r"\le ",
    "≥": r"\ge ",
    "≠": r"\ne ",
    "≈": r"\approx ",
    "℃": "°C",
    "℉": "°F",
}
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TRANSLATION = _FULL_WIDTH | {ord(character): spelling for character, spelling in _CHARACTERS.items()}

_SPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in [
        (r"~=", "!="),
        (r"\{,\}|,\\! ?", ","),
        (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm)(?![a-zA-Z])|(?<!\\)\\[!()\[\]]", ""),
        (r"(?<!\\)\\(?:[ ,;:]|q?quad)|~", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\([lg]e)q(?:slant)?(?![a-z])", r"\\\1"),
        (r"\\neq(?![a-z])", r"\\ne"),
        (r"\^ ?\{ ?\\circ ?\}|\^ ?\\circ|\\degree", "°"),
        (r"(?<=\d)\^\{? (st|nd|rd|th) \}?", r"\1"),  # the spaces are left by `\text`
        (r"\{([^{}]+)\\over\b([^{}]+)\}", r"\\frac{\1}{\2}"),
        (r"(?<=\\\\)\[[\d.]+(?:pt|ex|em|mm)\]", ""),  # space between a matrix's rows
        (r"\\%", "%"),
        (r"(?<!\\)\$(?! ?-?\.?\d)", ""),  # a delimiter without its partner
        (r"\\\$", "$"),
        (r"√ ?(\d+(?:\.\d+)?|[a-zA-Z])", r"\\sqrt{\1}"),
        (r"√", r"\\sqrt"),
        (rf"(?<![\\a-zA-Z])(pi\b|(?:{_FUNCTIONS})(?= ?[({{\d]))", r"\\\1"),
        (r"\\sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"(?<![\\a-zA-Z])[iI]nfinity\b", r"\\infty"),
        (r"\b(?i:negative|minus) +(?=[\d\\$])", "-"),
    ]
]


def normalize(text: str, *, is_math: bool = False) -> str:
    r"""Return `text` without its decoration.

    Afterwards a variable touches its coefficient and a word does not: `$3 m$` gives `3m`, `3\text{m}` gives `3 m`.

    Args:
        text: One statement.
        is_math: Whether all of it is in LaTeX's math mode, as the inside of a box is.
    """
    text = " ".join(text.translate(_TRANSLATION).split())
    text = re.sub(r"(?:(?<=[\d)])|(?<=\b[a-z])|(?<=\d[a-z])) ?\*\* ?(?=-?[\d(])", "^", text)  # Python's power
    text = _MARKUP.sub("", text)
    text = _SUPERSCRIPTS.sub(lambda match: f"^{{{_in_ascii(match[0])}}}", text)
    text = _VULGAR_FRACTION.sub(lambda match: f" {_in_ascii(match[0])}", text)
    text = _MATH_SPAN.sub(lambda match: _join_variables("".join(match.groups(""))), text)
    if is_math:
        text = _join_variables(text)
    text = _FRACTION_OF_UNITS.sub(r"\1/\2", text)
    for _ in range(2):  # bold text may hold plain text
        text = _TEXT.sub(r" \1 ", text)
    for pattern, spelling in _SPELLINGS:
        text = pattern.sub(spelling, text)
    text = " ".join(text.split())
    return re.sub(r"(?<!\.)\.$", "", text).strip()


def same_spelling(first: str, second: str) -> bool:
    """Return whether two normalized texts differ only in spaces that mean nothing."""
    return _compact(first) == _compact(second)


def _compact(text: str) -> str:
    text = re.sub(r"(?<=[_^]) ?\{ ?(\w) ?\}(?!\d)", r"\1", text)
    text = re.sub(r"(?<=\d) ?, (?=\d)", ";", text)  # `1, 000` is a list
    return re.sub(r"(?<!\d) | (?!\d)", "", text)  # `1 2` is not `12`


def _join_variables(formula: str) -> str:
    return _VARIABLES_AFTER_DIGIT.sub("", formula)


def _in_ascii(characters: str) -> str:
    plain = unicodedata.normalize("NFKC", characters)
    return plain.replace("\N{MINUS SIGN}", "-").replace("\N{FRACTION SLASH}", "/")
