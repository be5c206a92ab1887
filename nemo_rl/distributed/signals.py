"""The signals with which a scheduler, or a terminal that is closed, asks a run to save and end."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


@contextmanager
def shielding_children() -> Iterator[None]:
    """Schedulers signal every process of a job. Those started in this block inherit that the signals are blocked."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
