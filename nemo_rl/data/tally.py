"""Telling the user what became of their rows."""

import logging
from collections import Counter
from typing import NamedTuple

from nemo_rl.config.data import FilterConfig
from nemo_rl.errors import UserError

log = logging.getLogger("nemo_rl")

_MAX_REMARKS = 10  # a template's error may quote the row, which would make a line for every row


def filtered_out(config: FilterConfig, length: int) -> str | None:
    """Return why `data.dataset_cfg.filter` drops a row of this many tokens, or None if it keeps it."""
    if length < config.min_length:
        return f"shorter than data.dataset_cfg.filter.min_length ({config.min_length} tokens)"
    if config.max_length and length > config.max_length:
        return f"longer than data.dataset_cfg.filter.max_length ({config.max_length} tokens)"
    return None


class Remark(NamedTuple):
    """What happened to a row, as in `Remark("Truncated {rows} to 512 tokens (policy.max_seq_len)", drops=False)`."""

    text: str  # a whole sentence with no full stop, in which `{rows}` becomes "132 of 297 rows"
    drops: bool  # whether the row is left out


_OTHER_DROPS = Remark("Dropped {rows} for other reasons", drops=True)
_OTHER_CHANGES = Remark("Kept {rows} with other remarks", drops=False)


class Tally:
    """Counts the rows that were dropped or changed, by remark."""

    def __init__(self) -> None:
        self._counts: Counter[Remark] = Counter()
        self._first_locations: dict[Remark, str] = {}

    def add(self, remark: Remark, location: str) -> None:
        """Count the row at `location` under this remark."""
        if remark not in self._counts and len(self._counts) >= _MAX_REMARKS:
            remark = _OTHER_DROPS if remark.drops else _OTHER_CHANGES
        self._counts[remark] += 1
        self._first_locations.setdefault(remark, location)

    def report(self, name: str, total: int) -> None:
        """Log each remark with its count and its first row. It is an error if all `total` rows were dropped."""
        sentences = [self._sentence(remark, total) for remark in self._counts]
        dropped = sum(count for remark, count in self._counts.items() if remark.drops)
        if total and dropped == total:
            raise UserError(f"{name}: no row is left. {' '.join(sentences)}")
        for sentence in sentences:
            log.warning("%s: %s", name, sentence)

    def _sentence(self, remark: Remark, total: int) -> str:
        rows = f"{self._counts[remark]} of {total} {'row' if total == 1 else 'rows'}"
        # Not `format`, because the text may quote a template's or a row's braces.
        text = remark.text.replace("{rows}", rows, 1).removesuffix(".")
        return f"{text}. First: {self._first_locations[remark]}."
