"""Hashes of secret config values, with which a resumed run can tell whether they have changed."""

import hashlib
import json
import secrets
from typing import Any, TypeGuard

_FIELDS = {"shown", "salt", "scrypt"}


class Digest(dict[str, str]):
    """A salted, slow hash of a value, together with the text that `config.yaml` shows in its place.

    Only the dict is written to a manifest. The attribute `value` stays in memory, to be compared with a saved digest.
    """

    def __init__(self, value: Any, shown: str) -> None:
        salt = secrets.token_hex(16)
        super().__init__(shown=shown, salt=salt, scrypt=_scrypt(value, salt))
        self.value = value


def is_digest(saved: Any) -> TypeGuard[dict[str, str]]:
    """Return whether a value is a `Digest`, or one that was read back from a manifest as a plain dict."""
    return isinstance(saved, dict) and saved.keys() == _FIELDS


def is_digest_of(saved: dict[str, str], value: Any) -> bool:
    """Return whether a saved digest was made from this value."""
    return _scrypt(value, saved["salt"]) == saved["scrypt"]


def _scrypt(value: Any, salt: str) -> str:
    # A guess costs 16 MiB and tens of milliseconds. Stored checkpoints depend on these settings.
    text = json.dumps(value, sort_keys=True)
    return hashlib.scrypt(text.encode(), salt=bytes.fromhex(salt), n=2**14, r=8, p=1, dklen=16).hex()
