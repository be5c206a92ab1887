"""Preparing text from users and models for display."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters, so that the text cannot move a terminal's cursor or change its state."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def abridged(text: str, limit: int = 400) -> str:
    """Shorten a text to `limit` characters by leaving out its middle."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
