"""Telling the user what became of their rows."""

import logging
from collections import Counter

from nemo_rl.config.data import FilterConfig
from nemo_rl.errors import UserError

log = logging.getLogger("nemo_rl")

_MOST_REASONS = 10  # a template's error may quote the row


def filtered_out(config: FilterConfig, length: int) -> str | None:
    """Why the filter drops a row of this many tokens, if it does."""
    if length < config.min_length:
        return f"shorter than data.dataset_cfg.filter.min_length ({config.min_length} tokens)"
    if config.max_length and length > config.max_length:
        return f"longer than data.dataset_cfg.filter.max_length ({config.max_length} tokens)"
    return None


class Tally:
    """Rows that were dropped or changed, by reason."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[bool, str]] = Counter()
        self._first: dict[tuple[bool, str], str] = {}

    def add(self, reason: str, location: str, *, dropped: bool) -> None:
        if (dropped, reason) not in self._first:
            reason = reason if len(self._first) < _MOST_REASONS else "other reasons"
            self._first.setdefault((dropped, reason), location)
        self._counts[dropped, reason] += 1

    def report(self, name: str, total: int) -> None:
        lines = {
            key: f"{'dropped' if key[0] else 'kept'} {count} of {total} rows: {key[1]} (first: {self._first[key]})"
            for key, count in self._counts.items()
        }
        if total and sum(count for (dropped, _), count in self._counts.items() if dropped) == total:
            raise UserError(f"{name}: no row is left: {'; '.join(lines.values())}")
        for line in lines.values():
            log.warning("%s: %s.", name, line)
