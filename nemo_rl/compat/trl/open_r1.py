"""Rewards that pay as those do which Open R1's configs call `accuracy`, `format` and `tag_count`.

They take a step's completions as TRL passes them. The library's own `math` reward reads answers more carefully, and so
pays differently.
"""

import re

from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

Completions = list[list[dict[str, str]]]

_LAYOUT = re.compile(r"<think>\n.*\n</think>\n<answer>\n.*\n</answer>(\n|\Z)", re.DOTALL)
_TAGS = ("<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>")
# An answer must be well-formed LaTeX that is boxed or announced as the answer. A box comes first.
_STATED_ANSWER = LatexExtractionConfig(
    try_extract_without_anchor=False,
    boxed_match_priority=0,
    normalization_config=LatexNormalizationConfig(
        basic_latex=True, units=True, boxed="all", malformed_operators=False, nits=False
    ),
)


def accuracy(completions: Completions, solution: list[str]) -> list[float | None]:
    """Pay 1 for an answer that Math-Verify finds equal to the row's `solution`. None if it cannot read that."""
    return [_is_correct(text, truth) for text, truth in zip(_texts(completions), solution, strict=True)]


def think_then_answer(completions: Completions) -> list[float]:
    """Pay 1 for a reply that begins with a `<think>` block and an `<answer>` block, each tag on a line of its own."""
    return [float(bool(_LAYOUT.match(text))) for text in _texts(completions)]


def tag_count(completions: Completions) -> list[float]:
    """Pay a quarter for each of those four tags that occurs exactly once."""
    return [sum(text.count(tag) == 1 for tag in _TAGS) / len(_TAGS) for text in _texts(completions)]


def _texts(completions: Completions) -> list[str]:
    return [messages[0]["content"] for messages in completions]


def _is_correct(text: str, solution: str) -> float | None:
    truth = parse(solution, extraction_mode="first_match")
    if not truth:
        return None
    return float(verify(truth, parse(text, [_STATED_ANSWER], extraction_mode="first_match")))
