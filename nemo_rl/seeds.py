"""Derived random seeds. They depend on what is drawn, never on a rank or on the order of draws."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Hash the parts, such as `(run_seed, "dropout", step)`, into a 63-bit seed that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
