"""Gathering the numbers that a step logs."""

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
    """Return one value for each key, over the parts that have it: the sum of a count, and else the mean."""
    values = defaultdict(list)
    for part in parts:
        for key, value in part.items():
            values[key].append(value)
    return {
        key: sum(column) if key.removeprefix("value_") in _COUNTS else fmean(column) for key, column in values.items()
    }


def prefixed(prefix: str, metrics: Mapping[str, float]) -> Metrics:
    return {f"{prefix}/{key}": value for key, value in metrics.items()}


def by_dataset(items: Sequence[T], datasets: Sequence[str], figures: Callable[[list[T]], Metrics]) -> Metrics:
    """Validation figures over all items and, where there are several data sets, over each one's."""
    metrics, names = prefixed("val", figures(list(items))), dict.fromkeys(datasets)
    for name in names if len(names) > 1 else ():
        metrics |= prefixed(f"val/{name}", figures([i for i, own in zip(items, datasets, strict=True) if own == name]))
    return metrics


@contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    """Add the block's seconds to `time/PHASE`."""
    start = time.perf_counter()
    yield
    key = f"time/{phase}"
    metrics[key] = metrics.get(key, 0.0) + time.perf_counter() - start
