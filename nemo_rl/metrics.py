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
        combined[key] = sum(column) if is_count(key) else fmean(column)
    return combined


def is_count(key: str) -> bool:
    """Whether a metric counts events."""
    return key.removeprefix("value_") in _COUNTS  # the critic's metrics have this prefix


def prefixed(prefix: str, metrics: Mapping[str, float]) -> Metrics:
    """Return the metrics with `prefix/` in front of each name."""
    return {f"{prefix}/{key}": value for key, value in metrics.items()}


def by_dataset(items: Sequence[T], datasets: Sequence[str], figures: Callable[[list[T]], Metrics]) -> Metrics:
    """Compute validation metrics over all items and, if there are several data sets, for each data set too.

    `datasets` names each item's data set, and `figures` computes the metrics of a list of items.
    """
    metrics = Metrics()
    for prefix, indices in subsets(datasets).items():
        metrics |= prefixed(prefix, figures([items[index] for index in indices]))
    return metrics


def subsets(datasets: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of all items under `val` and, if there are several data sets, of each under `val/NAME`."""
    members = defaultdict(list)
    for index, name in enumerate(datasets):
        members[f"val/{name}"].append(index)
    return {"val": list(range(len(datasets)))} | (members if len(members) > 1 else {})


@contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    """Add the block's seconds to `time/PHASE`."""
    start = time.perf_counter()
    yield
    key = f"time/{phase}"
    metrics[key] = metrics.get(key, 0.0) + time.perf_counter() - start
