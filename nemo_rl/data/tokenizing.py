"""Tokenising a text as the continuation of another, in pieces that keep the tokenizer's memory small.

On its own, a text can get other first tokens than it has within a chat: some tokenizers put a space before it. So it
is tokenised together with the last characters before it, its anchor, whose tokens are then taken off.
"""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence

Encode = Callable[[list[str]], list[list[int]]]

_ANCHOR = 64  # characters before a text that can change its first tokens
_PIECE = 1 << 16  # characters that are tokenised at once; a tokenizer takes 200 bytes for each
_WORD_START = re.compile(r"(?<=[^\W\d])(?= [^\W\d])|(?<=\S\n)(?=\w)")


def encode_in_place(encode: Encode, pairs: Sequence[tuple[str, str]]) -> list["array[int]"]:
    """Tokenise the second text of each pair behind the first. A very long one is taken piece by piece."""
    encoded = [array("i") for _ in pairs]
    batch: list[tuple[int, str, str]] = []
    size = 0
    for index, (before, text) in enumerate(pairs):
        for piece in _pieces(text):
            batch.append((index, before[-_ANCHOR:], piece))
            before = piece
            size += len(piece)
            if size >= _PIECE:
                _extend(encode, encoded, batch)
                batch = []
                size = 0
    _extend(encode, encoded, batch)
    return encoded


def _extend(encode: Encode, encoded: list["array[int]"], batch: list[tuple[int, str, str]]) -> None:
    """Add the tokens of each piece of a batch to those of its text."""
    texts = list({text for _, anchor, piece in batch for text in (anchor, anchor + piece)})
    tokens = dict(zip(texts, encode(texts), strict=True))
    for index, anchor, piece in batch:
        anchor_tokens = tokens[anchor]
        both = tokens[anchor + piece]
        if both[: len(anchor_tokens)] == anchor_tokens:
            encoded[index].extend(both[len(anchor_tokens) :])
        else:  # a token spans the two, and the text before must keep the tokens that it has on its own
            encoded[index].extend(encode([piece])[0])


def _pieces(text: str) -> Iterator[str]:
    """Cut a long text where a word begins, which tokenizers do themselves."""
    start = 0
    while len(text) - start > _PIECE:
        end = start + _PIECE
        if word := _WORD_START.search(text, end - _PIECE // 2, end):
            end = word.start()
        yield text[start:end]
        start = end
    yield text[start:]
