"""Seeds come from what is being drawn, never from a rank or from the order of draws."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
