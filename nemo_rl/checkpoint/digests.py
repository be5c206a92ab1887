"""What a checkpoint keeps of a hidden value, so that a resume can tell whether it has changed."""

import hashlib
import json
import secrets
from typing import Any, TypeGuard

_FIELDS = {"shown", "salt", "scrypt"}


class Digest(dict[str, str]):
    """A salted, slow hash of a value, beside the form in which the value is shown.

    As a dict it goes into a manifest. The value itself stays in memory, to be checked against a manifest's digest.
    """

    def __init__(self, value: Any, shown: str) -> None:
        salt = secrets.token_hex(16)
        super().__init__(shown=shown, salt=salt, scrypt=_scrypt(value, salt))
        self.value = value


def is_digest(saved: Any) -> TypeGuard[dict[str, str]]:
    return isinstance(saved, dict) and saved.keys() == _FIELDS


def is_digest_of(saved: dict[str, str], value: Any) -> bool:
    return _scrypt(value, saved["salt"]) == saved["scrypt"]


def _scrypt(value: Any, salt: str) -> str:
    # A guess costs 16 MiB and tens of milliseconds. Stored checkpoints depend on these settings.
    text = json.dumps(value, sort_keys=True)
    return hashlib.scrypt(text.encode(), salt=bytes.fromhex(salt), n=2**14, r=8, p=1, dklen=16).hex()
