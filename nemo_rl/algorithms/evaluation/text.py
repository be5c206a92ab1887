"""Comparing a response's text with a reference, or with the best of a list of them."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

from nemo_rl.metrics import Metrics


def references(answer: Any) -> list[str]:
    answers = answer if isinstance(answer, list) else [answer]
    return [str(each).removesuffix(".0") if isinstance(each, float) else str(each) for each in answers]


def matches(response: str, answer: Any, *, part: bool = False, normalize: bool = False) -> bool:
    """Whether the response is the answer or, with `part`, has it among its words."""
    clean = _normalized if normalize else str.strip
    text, golds = clean(response), [gold for each in references(answer) if (gold := clean(each))]
    return any(re.search(rf"(?<!\w){re.escape(gold)}(?!\w)", text) for gold in golds) if part else text in golds


def rouge(response: str, answer: Any) -> Metrics:
    return {name: score.fmeasure for name, score in _rouge_scorer().score_multi(references(answer), response).items()}


def bleu(responses: Sequence[str], answers: Sequence[Any]) -> float:
    """Of the whole corpus, from 0 to 100."""
    from sacrebleu.metrics import BLEU

    return BLEU().corpus_score(responses, list(zip_longest(*map(references, answers)))).score


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    return RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=DefaultTokenizer())  # without one it logs


def _normalized(text: str) -> str:
    """Without letter case, articles, extra spaces, and punctuation that is not part of a number."""

    def kept(match: re.Match[str]) -> str:
        return "" if unicodedata.category(match[0]).startswith("P") else match[0]

    bare = re.sub(r"(?![-./]\d)[^\w\s]", kept, text.casefold())
    words = bare.split()
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words)
