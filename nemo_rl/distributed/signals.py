"""The signals with which a scheduler, or a closed terminal, asks a run to save and stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


@contextmanager
def shielding_children() -> Iterator[None]:
    """Block the stop signals in processes started within the block, since schedulers signal a whole job."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
