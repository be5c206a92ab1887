"""The ways in which a worker fails, and how often a run puts up with them."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_rl.errors import RunError

log = logging.getLogger("nemo_rl")

# Of torch's allocators for a GPU and the CPU, NCCL and cuBLAS, and vLLM's start. Only the first has a class.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED|No available memory for the cache blocks"
)
# torch recommends them even where they are on, as they are wherever that is safe.
_EXPANDABLE_SEGMENTS_ADVICE = re.compile(
    r"\s*If reserved but unallocated memory is large try setting \S+ to avoid fragmentation\."
    r"(\s+See documentation for Memory Management\s+\(\S+\))?"
)


class WorkerFault(RunError):
    """What new workers may not meet again: a lost connection, a device's error, a file system that stalled."""


class WorkerLost(WorkerFault):
    """It has died or hangs. The errors of the ranks that waited for it come of that."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError | ValueError):
        return _OUT_OF_MEMORY.search(str(error)) is not None
    return isinstance(error, MemoryError)


def out_of_memory(phase: str, advice: str, error: Exception) -> RunError:
    """It would only happen again, so it ends the run."""
    report = _EXPANDABLE_SEGMENTS_ADVICE.sub("", str(error))
    return RunError(f"ran out of memory while {phase}. {advice}\n{report}")


@contextmanager
def needing_memory(phase: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise out_of_memory(phase, advice, error) from error


class Retries:
    """Faults count as one series until the run gets past the furthest point that it had reached."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._series: list[RunError] = []
        self._furthest = -1

    def allow(self, fault: RunError, reached: int, remedy: str) -> None:
        """Announce the remedy, or raise the first fault of a series that has grown too long."""
        if reached > self._furthest:
            self._series, self._furthest = [], reached
        self._series.append(fault)
        if (count := len(self._series)) > self._limit:
            first = self._series[0]
            preface = f"{count} faults in a row, and recovery.max_restarts is {self._limit}. The first: "
            raise RunError(f"{preface * (count > 1)}{first}") from first
        log.error("%s (%d of %d), because %s", remedy, count, self._limit, str(fault).partition("\n")[0])
