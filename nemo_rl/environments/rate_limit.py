"""Even spacing for the calls of several threads."""

import threading
import time

from nemo_rl.errors import RunError


class RateLimit:
    """Spaces calls evenly. With None, there is no limit."""

    def __init__(self, calls_per_minute: float | None) -> None:
        self._gap = 60 / calls_per_minute if calls_per_minute else 0.0
        self._next = 0.0  # the earliest time for the next call
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def wait(self) -> None:
        """Block until it is this call's turn."""
        with self._lock:
            if self._closed.wait(max(0.0, self._next - time.monotonic())):
                raise RunError("The reward pool was closed during a call.")
            self._next = time.monotonic() + self._gap

    def close(self) -> None:
        """Make every call that waits, now or later, raise at once."""
        self._closed.set()
