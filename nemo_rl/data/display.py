"""Rows and their lengths as text for a terminal."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from nemo_rl.data.encoding import TokenSequence
from nemo_rl.data.template import Template

_BINS = 10
_BAR_WIDTH = 40  # characters


def marked_text(sequence: TokenSequence, template: Template, shorten: Callable[[str], str] = str) -> str:
    """Return a sequence as the model sees it, with what is trained in ⟦ ⟧. `shorten` gets each stretch."""
    texts = []
    for is_trained, run in groupby(zip(sequence.tokens, sequence.trained, strict=True), lambda pair: pair[1]):
        text = shorten(template.decode([token for token, _ in run]))
        texts.append(f"⟦{text}⟧" if is_trained else text)
    return "".join(texts)


def histogram(lengths: Sequence[int]) -> str:
    """Return a summary of some lengths in tokens, and a bar for each of up to ten equal ranges."""
    values = np.asarray(lengths)
    low = int(values.min())
    high = int(values.max())
    width = math.ceil((high - low + 1) / _BINS)
    counts = np.bincount((values - low) // width)
    median, p95 = np.percentile(values, [50, 95], method="inverted_cdf")
    lines = [f"shortest {low}, median {median}, 95th percentile {p95}, longest {high}"]
    length_digits = len(str(high))
    count_digits = len(str(len(values)))
    for number, count in enumerate(counts.tolist()):
        first = low + number * width
        last = min(first + width - 1, high)
        bar = "█" * math.ceil(count * _BAR_WIDTH / int(counts.max()))
        lines.append(f"  {first:>{length_digits}} to {last:>{length_digits}}  {count:>{count_digits}}  {bar}")
    return "\n".join(line.rstrip() for line in lines)
