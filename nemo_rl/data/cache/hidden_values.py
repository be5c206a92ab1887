"""Keeping a config's secrets, and what it takes from the environment, out of the cache.

A row's location may hold a URL with a password, and its messages a system prompt from a variable. In the cache each
such value is a placeholder, which only a process that has the value can turn back.
"""

import hashlib
from pathlib import PurePosixPath

from nemo_rl.config.masking import is_distinctive, masks
from nemo_rl.data.splits import stem_of


class HiddenValues:
    """Swaps hidden values and their placeholders in pickled bytes."""

    def __init__(self, values: dict[bytes, bytes]) -> None:
        """`values` has each value under its placeholder."""
        self._values = values
        self._used: set[bytes] = set()

    @classmethod
    def of_this_process(cls, key: bytes) -> "HiddenValues":
        """Return the hidden values of the configs that have been loaded, with their placeholders for an entry's key."""
        spellings = set()
        for value in masks():
            # A data set is named after its file, and the names of columns are compared in lower case.
            derived = [stem_of(PurePosixPath(value).name), value.lower()]
            spellings.update([value, *filter(is_distinctive, derived)])
        longest_first = sorted(spellings, key=len, reverse=True)
        encoded = [spelling.encode(errors="surrogatepass") for spelling in longest_first]  # as pickle encodes text
        return cls({hashlib.blake2b(value, key=key, digest_size=16).digest(): value for value in encoded})

    @classmethod
    def behind(cls, placeholders: list[bytes], key: bytes) -> "HiddenValues | None":
        """Return the values that these placeholders stand for, or None if this process lacks one of them."""
        known = cls.of_this_process(key)._values
        if not known.keys() >= set(placeholders):
            return None
        return cls({placeholder: known[placeholder] for placeholder in placeholders})

    @property
    def used_placeholders(self) -> list[bytes]:
        """The placeholders that `replace` has written."""
        return sorted(self._used)

    def replace(self, data: bytes) -> bytes:
        """Put placeholders where the values are."""
        for placeholder, value in self._values.items():
            if value in data:
                data = data.replace(value, placeholder)
                self._used.add(placeholder)
        return data

    def restore(self, data: bytes) -> bytes:
        """Undo `replace`."""
        for placeholder, value in self._values.items():
            data = data.replace(placeholder, value)
        return data
