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
    if any(key.startswith(f"{other}.") for other in known):  # the mistake is in an entry, such as `env.rewards.NAME`
        return []
    for find in (_misspelt, _in_another_section, _one_section_deeper, _shortened):
        if found := find(key, known):
            return found if len(found) <= _MOST_SUGGESTIONS else []
    return []


def _one_section_deeper(key: str, known: Sequence[str]) -> list[str]:
    """Find `grpo.env.reward` for `grpo.reward`, and `policy.lora.rank` for `lora.rank`."""
    parts, found = key.split("."), []
    if parts[-1] == "enabled":  # it says nothing about which section was meant
        return []
    for other in known:
        longer = other.split(".")
        if any(longer[:skipped] + longer[skipped + 1 :] == parts for skipped in range(len(longer) - 1)):
            found.append(other)
    return found


def _misspelt(key: str, known: Sequence[str]) -> list[str]:
    """Find `grpo.learning_rate` for `grpo.lerning_rate`."""
    close = [other for other in known if _is_misspelt_key(key, other)]
    return sorted(close, key=lambda other: _similarity(key, other))[-1:]


def _shortened(key: str, known: Sequence[str]) -> list[str]:
    """Find `policy.model_name` for `policy.model`, and `sft.max_num_epochs` for `sft.epochs`."""
    section, _, name = key.rpartition(".")
    found = []
    for other in known:
        other_section, _, other_name = other.rpartition(".")
        if other_section == section and set(name.split("_")) <= set(other_name.split("_")):
            found.append(other)
    return found


def _in_another_section(key: str, known: Sequence[str]) -> list[str]:
    """Find `grpo.learning_rate` for `policy.learning_rate`. A namesake deep in another section is chance."""
    name = key.rpartition(".")[2]
    return [other for other in known if other.rpartition(".")[2] == name and other.count(".") <= key.count(".")]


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
