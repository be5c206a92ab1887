"""Helpers that combine, name and time the metrics of a step."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import TypeVar

T = TypeVar("T")
Metrics = dict[str, float]

# These count events, so they add up. Everything else is averaged.
_COUNTS = (
    "skipped_samples",
    "skipped_updates",
    "reward_timeouts",
    "reward_retries",
    "reward_truncations",
    "engine_retries",
    "episode_retries",
)


def combine(parts: Iterable[Mapping[str, float]]) -> Metrics:
    """Merge several dicts of metrics. Counts are summed, and other metrics are averaged over the dicts with them."""
    values = defaultdict(list)
    for part in parts:
        for key, value in part.items():
            values[key].append(value)
    combined = {}
    for key, column in values.items():
        is_count = key.removeprefix("value_") in _COUNTS  # the critic's metrics have this prefix
        combined[key] = sum(column) if is_count else fmean(column)
    return combined


def prefixed(prefix: str, metrics: Mapping[str, float]) -> Metrics:
    """Return the metrics with `prefix/` in front of each name."""
    return {f"{prefix}/{key}": value for key, value in metrics.items()}


def by_dataset(items: Sequence[T], datasets: Sequence[str], figures: Callable[[list[T]], Metrics]) -> Metrics:
    """Compute validation metrics over all items and, if there are several data sets, for each data set too.

    `datasets` names each item's data set, and `figures` computes the metrics of a list of items.
    """
    metrics = prefixed("val", figures(list(items)))
    names = dict.fromkeys(datasets)
    if len(names) > 1:
        for name in names:
            subset = [item for item, dataset in zip(items, datasets, strict=True) if dataset == name]
            metrics |= prefixed(f"val/{name}", figures(subset))
    return metrics


@contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    """Add the block's seconds to `time/PHASE`."""
    start = time.perf_counter()
    yield
    key = f"time/{phase}"
    metrics[key] = metrics.get(key, 0.0) + time.perf_counter() - start
