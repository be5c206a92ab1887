"""Telling the user what became of their rows."""

import logging
from collections import Counter

from nemo_rl.config.data import FilterConfig
from nemo_rl.errors import UserError

log = logging.getLogger("nemo_rl")


def filtered_out(config: FilterConfig, length: int) -> str | None:
    """Why the filter drops a row of this many tokens, if it does."""
    if length < config.min_length:
        return f"shorter than data.dataset_cfg.filter.min_length ({config.min_length} tokens)"
    if config.max_length and length > config.max_length:
        return f"longer than data.dataset_cfg.filter.max_length ({config.max_length} tokens)"
    return None


def report(key: str, total: int, dropped: Counter[str], changed: Counter[str]) -> None:
    """The counters go by reason."""
    if total and dropped.total() == total:
        raise UserError(f"{key}: every row is dropped: " + "; ".join(f"{n} {why}" for why, n in dropped.items()))
    for verb, counts in (("dropped", dropped), ("kept", changed)):
        for reason, count in counts.items():
            log.warning("%s: %s %d of %d rows: %s.", key, verb, count, total, reason)
