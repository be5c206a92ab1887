"""Pick the answer out of a sentence."""

import re
from itertools import pairwise

from nemo_rl.environments.math_reward import vocabulary
from nemo_rl.environments.math_reward.extraction import Statement
from nemo_rl.environments.math_reward.numerals import MAGNITUDES
from nemo_rl.environments.math_reward.quantities import read_quantity
from nemo_rl.environments.math_reward.units import read_unit

# Words, with the punctuation between them. What lies between two runs of these is a formula.
_WORDS = re.compile(
    r"(?:(?<![\\a-zA-Z\d{_^])(?<!\{ )[^\W\d_]{2,}+(?:'[a-z]+)?+(?![_^]| \^)|[^\x00-\u03ff\u2000-\u2bff]"
    r"|(?<!\S)[éèà](?= )|(?<!\S)[aIA](?= (?:[a-z]{2}|[\d$])))(?:[ ,:;.]|-(?=[a-z]{2}))*+"
)
_IS_FORMULA = re.compile(r"\d|\\[a-zA-Z]|[a-zA-Z] ?[-+^=<>/_] ?[a-zA-Z(]")
_CLAUSE_END = re.compile(r"[,;:.](?= |$)| - |—| (?=(?:because|since|which|as|so|when|where|but|while)\b)")
_EXPLANATION = re.compile(r"\W*(?:because|since|which|as|so|when|where|not|given|with|after|i\.e|that is)\b")
_INTRODUCES = re.compile(
    r"(?::|\b(?:is|are|about|approximately|exactly|USD?|Rs\.?)|[是为约共]|\w \w+(?:[^s]s|ed)) ?$", re.IGNORECASE
)
_CIRCUMSTANCE = re.compile(
    r" (?:in|for|after|before|per|on|at|with|each|every|during|from|by|of|over|if|when|to \w+)\b"
)
_JOINS_VALUES = re.compile(
    r"(?:[^ ]+ ){0,2}(?:and|to|through|out of|times|plus|minus|over|point|(?:divided|multiplied) by|mod|modulo"
    r"|remainder(?: of)?|(?:more|less) than|power of|choose|to the|[和到至余])|of|by|in base"
)
_ARROW = re.compile(r"⇒|\\(?:Rightarrow|implies)")
_ALTERNATIVE = re.compile(r",? \(?(?:or|ou|oder|или)\b|(?<=\d) o (?=\d)|或者?")


def first_clause(text: str) -> str:
    """Return `text` up to where an explanation begins, as in `Yes, because ...`, unless another answer follows."""
    end = re.search(r"[,;.]? (?:because|since|which|as)\b|[,;.:] | - ", text)
    if end is None or _ALTERNATIVE.search(text):
        return text
    explanation = text[end.end() :]
    if len(explanation.split()) < 2 or re.match(r"(?:but|no|wait|actually|sorry)\b", explanation):
        return text
    if re.search(r"\b(?:yes|no)$", explanation, re.IGNORECASE):  # `No, I mean yes`
        return text
    clause = text[: end.start()]
    if clause.lower() not in ("yes", "no", "true", "false") and re.match(r", \w+(?:,| and) ", text[end.start() :]):
        return text  # `Tuesday, Wednesday and Friday`
    return clause


def alternatives(statement: Statement) -> list[Statement]:
    """Split `1/2 or 0.5` into its values. A statement with several is right only if each of them is."""
    parts = [_balanced(part.strip()) for part in _ALTERNATIVE.split(statement.text)]
    parts = [part for part in parts if re.search(r"\d", part)]
    if len(parts) < 2:
        return [statement]
    return [Statement(part, statement.place) for part in parts]


def value_phrase(statement: Statement) -> str:
    """Return the value that a statement gives, with the words after it, or nothing if the words before it change it.

    That is a box's only value, the first one after a marker, or the last one in a closing sentence.
    """
    text = statement.text
    if statement.place == "end":
        text = _ARROW.split(text)[-1].strip()
    spans = _value_spans(text)
    if not spans:
        is_only_prose = statement.place == "end" and read_quantity(text).nouns  # `One way is to add them`
        return "" if is_only_prose else text
    if statement.place == "box" and len(spans) > 1:
        return ""
    index = len(spans) - 1 if statement.place == "end" else 0
    start, end = spans[index]
    before = text[:start]
    if vocabulary.DENIES_WHAT_FOLLOWS.search(before) or vocabulary.CHANGES_WHAT_FOLLOWS.search(before):
        return ""
    if re.search(r"[a-zA-Z]$", before) and not text[start:].startswith(("=", "$")):  # `abs(5)`, `CO2`
        return ""
    if re.search(r"[a-zA-Z] $", before) and re.match(r"[-+] ", text[start:]):  # `cost - 5`
        return ""
    if statement.place == "box":
        return text[start:] if not before or _INTRODUCES.search(before) else ""
    after = text[end:]
    if re.search(r"\botherwise\b", after):  # `5 if x is even and 6 otherwise`
        return ""
    if clause_end := _CLAUSE_END.search(after):
        aside = after[clause_end.start() :]
        if re.search(r"\d|^\W*or\b", aside) and not _EXPLANATION.match(aside):  # `5, no wait, 6`
            return ""
        after = after[: clause_end.start()]
    if index + 1 < len(spans) and (circumstance := _CIRCUMSTANCE.search(after)):  # `57 dollars in 3 days`
        after = after[: circumstance.start()]
    return _balanced(text[start:end] + after)


def _value_spans(text: str) -> list[tuple[int, int]]:
    """Return where each value lies. `3 out of 4` and `2 hours 30 minutes` are one value each."""
    gaps = [(0, 0), *(words.span() for words in _WORDS.finditer(text)), (len(text), len(text))]
    spans: list[tuple[int, int]] = []
    for (_, start), (end, _) in pairwise(gaps):
        piece = text[start:end]
        if not _IS_FORMULA.search(piece):
            continue
        end = start + len(piece.rstrip(' ,;:.("*#'))
        start += len(piece) - len(piece.lstrip(' ,;:)"#'))
        if spans and _continues(text[spans[-1][1] : start].strip(), text[start:end]):
            start = spans.pop()[0]
        spans.append((start, end))
    return spans


def _continues(words: str, formula: str) -> bool:
    """Return whether a formula belongs to the value before it, given the words between them."""
    if re.match(r"[+*/^=<>]|[-x] |\\(?:times|cdot|div|approx)", formula):
        return True
    if _JOINS_VALUES.fullmatch(words.lstrip(", ")) or words in MAGNITUDES:
        return True
    unit, rest = read_unit(words)
    return unit is not None and not rest.strip()


def _balanced(text: str) -> str:
    """Drop a parenthesis or a quotation mark of the sentence that came along with the value."""
    text = text.strip(' "*')
    if text.endswith(")") and text.count(")") > text.count("(") + text.count("["):
        return text[:-1].strip()
    if text.startswith("(") and text.count("(") > text.count(")") + text.count("]"):
        return text[1:].strip()
    return text
