"""Decoding long texts by table, for the byte-level tokenizers that most models have.

The driver decodes every response of a step. With the tokenizer itself, that would be a third of all its work.
"""

from typing import Any

import numpy as np
from tokenizers.decoders import ByteLevel
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

# A byte-level vocabulary writes each byte as one character: a visible one as itself, the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(0x100) if byte not in _VISIBLE]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + index): byte for index, byte in enumerate(_INVISIBLE)}


class ByteTable:
    """The bytes of each token, for a tokenizer whose text is nothing but those bytes end to end."""

    def __init__(self, tokenizer: Any) -> None:
        backend = tokenizer.backend_tokenizer
        size = max(backend.get_vocab().values()) + 1
        # A model may have more tokens than its tokenizer. Those have no text, and all share the last entry.
        self._bytes = np.array([_bytes_of(backend.id_to_token(token) or "") for token in range(size + 1)], object)

    @classmethod
    def of(cls, tokenizer: Any) -> "ByteTable | None":
        """Return the tokenizer's table, or None if it does anything more to decode."""
        for method in ("decode", "_decode"):
            if getattr(type(tokenizer), method, None) is not getattr(PreTrainedTokenizerFast, method):
                return None
        backend = tokenizer.backend_tokenizer
        if not isinstance(backend.decoder, ByteLevel):
            return None
        # Llama 3 asks for spaces to be cleaned up, and transformers ignores that for BPE unless it is told otherwise.
        if tokenizer.clean_up_tokenization_spaces:
            is_forced = tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
            if is_forced or not isinstance(backend.model, BPE):
                return None
        return cls(tokenizer)

    def decode(self, tokens: np.ndarray) -> str:
        """Return the same text as the tokenizer does, with the special tokens."""
        return b"".join(self._bytes.take(tokens, mode="clip").tolist()).decode(errors="replace")


def _bytes_of(token: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, token))
    except KeyError:  # an added token, which is written as plain text
        return token.encode()
