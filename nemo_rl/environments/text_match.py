"""Comparing a response's text with a reference, or with the best of a list of them."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

from nemo_rl.metrics import Metrics

_HAN = "\u3040-\u30ff\u4e00-\u9fff"  # Chinese characters and kana, which are written without spaces


def references(answer: Any) -> list[str]:
    """Return an answer, or each of a list of answers, as text. The float 3.0 becomes `3`."""
    answers = answer if isinstance(answer, list) else [answer]
    return [str(each).removesuffix(".0") if isinstance(each, float) else str(each) for each in answers]


def matches(response: str, answer: Any, *, part: bool = False, normalize: bool = False) -> bool:
    """Whether the response is the answer or, with `part`, has it among its words."""
    clean = _normalized if normalize else str.strip
    text = clean(response)
    golds = [gold for gold in map(clean, references(answer)) if gold]
    if part:
        return any(re.search(_as_words(gold), text) for gold in golds)
    return text in golds


def rouge(response: str, answer: Any) -> Metrics:
    """Return the F-measures of ROUGE-1, ROUGE-2 and ROUGE-L against the best reference."""
    return {name: score.fmeasure for name, score in _rouge_scorer().score_multi(references(answer), response).items()}


def bleu(responses: Sequence[str], answers: Sequence[Any]) -> float:
    """Return the BLEU score of the whole corpus, from 0 to 100."""
    from sacrebleu.metrics import BLEU  # here, because few runs need it

    is_chinese = sum(bool(re.search(f"[{_HAN}]", references(answer)[0])) for answer in answers) > len(answers) / 2
    metric = BLEU(tokenize="zh" if is_chinese else "13a")
    return metric.corpus_score(responses, list(zip_longest(*map(references, answers)))).score


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # here, because it imports NLTK, which is slow

    # Its own tokenizer is this one for the letters a to z, and finds no words in other scripts.
    words = SimpleNamespace(tokenize=lambda text: re.findall(rf"[{_HAN}]|[^\W_{_HAN}]+", text.lower()))
    return RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=words)


def _as_words(gold: str) -> str:
    """Return a pattern that finds the text as whole words: 5 is not found in 0.5, -5 or 5,000."""
    before = r"(?<![\w-])(?<!\d[.,])" if gold[0].isdigit() else r"(?<!\w)"
    return before + re.escape(gold) + (r"(?!\w|[.,]\d)" if gold[-1].isdigit() else r"(?!\w)")


def _normalized(text: str) -> str:
    """Remove letter case, articles, extra spaces, and punctuation that is not part of a number."""

    def kept(match: re.Match[str]) -> str:
        return "" if unicodedata.category(match[0]).startswith("P") else match[0]

    bare = re.sub(r"(?![-./]\d)[^\w\s]", kept, text.casefold())
    words = bare.split()
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words)
