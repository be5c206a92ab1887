"""How large and how deep a row may be."""

from typing import Any

from nemo_rl.errors import UserError

# Reading a row takes a few times its size, and later steps make copies of their own.
MAX_ROW_BYTES = 64 * 2**20
# Rows are pickled and logged later, which both recurse.
MAX_DEPTH = 100


def check_size(size: int, location: str) -> None:
    """Refuse a row of `size` bytes if it is past the limit."""
    if size > MAX_ROW_BYTES:
        raise UserError(f"{location}: the row is longer than the limit of {MAX_ROW_BYTES >> 20} MiB")


def check_object(value: Any, location: str) -> None:
    """Refuse a row that is not a dict, or that is nested too deeply."""
    if not isinstance(value, dict):
        raise UserError(f'{location}: a row must be an object such as {{"question": "..."}}, not {value!r:.60}')
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        next_level = []
        for container in level:
            children = container.values() if isinstance(container, dict) else container
            next_level += [child for child in children if isinstance(child, (dict, list))]
        if not next_level:
            return
        level = next_level
    raise too_deep(location)


def too_deep(location: str) -> UserError:
    """Return the error for a row that is nested too deeply."""
    return UserError(f"{location}: values are nested more than {MAX_DEPTH} levels deep")
