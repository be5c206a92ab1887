"""What a user may have meant by a name that does not exist. A wrong hint misleads, so only a close one is given."""

from collections.abc import Sequence
from difflib import SequenceMatcher

_CLOSE = 0.8  # difflib's ratio: one wrong letter in five
_LONGEST_KEY = 200  # characters; longer text is no slip of the keyboard, and is slow to compare
_MOST_SUGGESTIONS = 2


def similar_name(name: str, known: Sequence[str]) -> str | None:
    """Return the known name of which `name` is probably a misspelling."""
    close = [other for other in known if _is_misspelling(name.lower(), other)]
    return max(close, key=lambda other: _similarity(name.lower(), other), default=None)


def similar_keys(key: str, known: Sequence[str]) -> list[str]:
    """Return the known dotted keys that `key` probably stands for. The list is empty if there is no telling."""
    key = key.lower().replace("-", "_")
    section, _, name = key.rpartition(".")
    names = {other: other.rpartition(".")[2] for other in known}

    misspelt = [other for other in known if _is_misspelt_key(key, other)]
    misplaced = [other for other in known if names[other] == name]
    moved_deeper = [other for other in misplaced if section and other.startswith(f"{section}.")]
    # `policy.model` for `policy.model_name`, or `sft.epochs` for `sft.max_num_epochs`.
    siblings = [other for other in known if other.rpartition(".")[0] == section]
    shortened = [other for other in siblings if set(name.split("_")) <= set(names[other].split("_"))]

    if moved_deeper:
        found = _outermost(moved_deeper)
    elif misspelt:
        found = [max(misspelt, key=lambda other: _similarity(key, other))]
    else:
        found = shortened or _outermost(misplaced)
    return found if len(found) <= _MOST_SUGGESTIONS else []


def _is_misspelt_key(key: str, known: str) -> bool:
    """Compare part by part, or a long section name in common would make any two of its keys look alike."""
    parts, known_parts = key.split("."), known.split(".")
    # The key may go on past the known one, into a mapping of free-form arguments.
    return len(parts) >= len(known_parts) and all(map(_is_misspelling, parts, known_parts))


def _is_misspelling(name: str, known: str) -> bool:
    if len(name) > _LONGEST_KEY:
        return False
    has_swapped_letters = sorted(name) == sorted(known)
    return has_swapped_letters or _similarity(name, known) >= _CLOSE


def _similarity(one: str, other: str) -> float:
    return SequenceMatcher(None, one[:_LONGEST_KEY], other).ratio()


def _outermost(keys: list[str]) -> list[str]:
    depth = min((key.count(".") for key in keys), default=0)
    return [key for key in keys if key.count(".") == depth]
