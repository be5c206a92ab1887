"""How long the driver waits for nodes and workers, and the watchdog that fails a call that takes longer."""

import math
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from threading import Event, Thread
from typing import Any, NamedTuple, Self

import torch

from nemo_rl.config.recovery import RecoveryConfig

_SETTLE_SECONDS = 5  # resources that the previous job has just released take a moment to show as free
_HANG_SECONDS = {"cuda": 30 * 60, "cpu": 6 * 3600}


class Timeouts(NamedTuple):
    """The driver's timeouts, in seconds."""

    hang_seconds: float | None = None
    for_nodes: float = _SETTLE_SECONDS

    @classmethod
    def of(cls, options: RecoveryConfig, *, after_a_fault: bool = False) -> "Timeouts":
        """Read them from the config. Only after a fault does the run wait long for nodes, which may be restarting."""
        if after_a_fault:
            return cls(options.hang_seconds, max(_SETTLE_SECONDS, options.node_wait_seconds))
        return cls(options.hang_seconds, _SETTLE_SECONDS)

    def for_a_call(self, device: torch.device) -> float:
        """Return how long a call to a worker may take before the worker counts as hung."""
        return self.hang_seconds or _HANG_SECONDS[device.type]


class Watchdog:
    """Fails the futures that are not done in time.

    It counts its own one-second ticks instead of reading the clock, so time during which the job is suspended does not
    count.
    """

    def __init__(self) -> None:
        self._open: dict[Future[Any], tuple[int, Callable[[], Exception]]] = {}
        self._ticks = 0
        self._closed = Event()
        self._thread = Thread(target=self._run, name="watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        self._expire(math.inf)  # the workers are gone, so fail whatever still waits for them

    def watch(self, future: Future[Any], seconds: float, error: Callable[[], Exception]) -> None:
        """Fail the future with `error()` unless it is done within `seconds`."""
        self._open[future] = self._ticks + math.ceil(seconds), error
        future.add_done_callback(self._open.pop)

    def _run(self) -> None:
        while not self._closed.wait(1):
            self._ticks += 1
            self._expire(self._ticks)

    def _expire(self, now: float) -> None:
        for future, (due, error) in self._open.copy().items():
            if due < now:
                with suppress(InvalidStateError):  # the answer has just come
                    future.set_exception(error())
