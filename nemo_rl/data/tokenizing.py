"""Tokenising a text behind the one before it, in pieces that keep the tokenizer's memory small."""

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
        start = tokens[anchor]
        both = tokens[anchor + piece]
        # If a token spans the two, the text before keeps the tokens that it has on its own.
        encoded[index].extend(both[len(start) :] if both[: len(start)] == start else encode([piece])[0])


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
