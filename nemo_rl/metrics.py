"""Gathering the numbers that a step logs."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean

Metrics = dict[str, float]

# These count events, so they add up. Everything else is averaged.
_COUNTS = frozenset({"skipped_samples", "skipped_updates", "reward_timeouts", "reward_retries", "engine_retries"})


def combine(parts: Iterable[Mapping[str, float]]) -> Metrics:
    """One value for each key, over the parts that have it."""
    values = defaultdict(list)
    for part in parts:
        for key, value in part.items():
            values[key].append(value)
    return {key: sum(column) if key in _COUNTS else fmean(column) for key, column in values.items()}


def prefixed(prefix: str, metrics: Mapping[str, float]) -> Metrics:
    return {f"{prefix}/{key}": value for key, value in metrics.items()}


@contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"time/{phase}"] = time.perf_counter() - start
