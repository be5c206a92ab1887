"""Worker failures, out-of-memory errors, and the limit on restarts."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_rl.errors import RunError

log = logging.getLogger("nemo_rl")

# The messages of torch's GPU and CPU allocators, NCCL, cuBLAS and vLLM. Only the first has an exception class.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED|No available memory for the cache blocks"
)
# torch gives this advice even when expandable segments are on, and we turn them on wherever that is safe.
_EXPANDABLE_SEGMENTS_ADVICE = re.compile(
    r"\s*If reserved but unallocated memory is large try setting \S+ to avoid fragmentation\."
    r"(\s+See documentation for Memory Management\s+\(\S+\))?"
)


class WorkerFault(RunError):
    """A failure that a restart may fix, such as a lost connection, a device error or a stalled file system."""


class WorkerLost(WorkerFault):
    """A worker died or hangs. Errors on the ranks that waited for it are only a consequence."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an exception says that a GPU or the CPU ran out of memory."""
    if isinstance(error, RuntimeError | ValueError):
        return _OUT_OF_MEMORY.search(str(error)) is not None
    return isinstance(error, MemoryError)


def out_of_memory(phase: str, advice: str, error: Exception) -> RunError:
    """Return the error that ends a run that is out of memory.

    It is no `WorkerFault`, since a restart would not help.
    """
    report = _EXPANDABLE_SEGMENTS_ADVICE.sub("", str(error))
    return RunError(f"ran out of memory while {phase}. {advice}\n{report}")


@contextmanager
def explain_out_of_memory(phase: str, advice: str) -> Iterator[None]:
    """Turn an out-of-memory error in the block into a `RunError` that names the phase and gives the advice."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise out_of_memory(phase, advice, error) from error


class Retries:
    """Limits the restarts in a row. The count starts again when the run gets further than it had been before."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._series: list[RunError] = []
        self._furthest = -1

    def count_fault(self, fault: RunError, reached: int, remedy: str) -> None:
        """Log the remedy for a fault at step `reached`.

        If there were too many faults in a row, raise the first instead.
        """
        if reached > self._furthest:
            self._series = []
            self._furthest = reached
        self._series.append(fault)
        count = len(self._series)
        if count > self._limit:
            first = self._series[0]
            message = str(first)
            if count > 1:
                message = f"{count} faults in a row, and recovery.max_restarts is {self._limit}. The first: {first}"
            raise RunError(message) from first
        log.error("%s (%d of %d), because %s", remedy, count, self._limit, str(fault).partition("\n")[0])
