"""Being asked to stop: by a scheduler's signal, by Ctrl-C, or by the clock."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from nemo_rl.distributed.signals import STOP_SIGNALS
from nemo_rl.errors import Preempted


class Stop:
    def __init__(self, minutes: float | None) -> None:
        self.reason: str | None = None
        self._has_trained = False
        self._deadline = time.monotonic() + 60 * minutes if minutes else None

    @classmethod
    @contextmanager
    def listen(cls, minutes: float | None) -> Iterator["Stop"]:
        """Outside `deferred` there is nothing to save, so a signal ends the run at once."""

        stop = cls(minutes)
        try:
            with _handling(stop._at_once, *STOP_SIGNALS):
                yield stop
        except SystemExit as ending:
            if ending.code == signal.SIGTERM:  # from the handler that `ray.init` puts in place of ours
                raise Preempted from None
            raise

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._has_trained = True
        with _handling(self._note, *STOP_SIGNALS, signal.SIGINT):
            yield

    def is_due(self, seconds_needed: float) -> bool:
        """`seconds_needed` is what one more step and a save would take."""
        if not self.reason and self._deadline and time.monotonic() + seconds_needed >= self._deadline:
            self.reason = "checkpoint.time_limit_minutes"
        return self.reason is not None

    def leave(self) -> NoReturn:
        raise KeyboardInterrupt if self.reason == "Ctrl-C" else Preempted

    def _at_once(self, received: signal.Signals) -> None:
        if received == signal.SIGUSR1 and "SLURM_JOB_ID" in os.environ and not self._has_trained:
            # Requeued, it would only come here again. `except Exception` cannot swallow this on its way out.
            raise SystemExit("error: the job's time ran out before the run had started. Raise --time.")
        raise Preempted

    def _note(self, received: signal.Signals) -> None:
        is_key = received == signal.SIGINT
        if is_key and self.reason:
            raise KeyboardInterrupt
        if not self.reason:
            self.reason = "Ctrl-C" if is_key else received.name
            with suppress(OSError):  # not through `print`, which this may have interrupted
                os.write(2, f"\n{self.reason}: stopping after this step, with a save. Ctrl-C stops now.\n".encode())


@contextmanager
def _handling(handler: Callable[[signal.Signals], None], *signals: signal.Signals) -> Iterator[None]:
    """Only the main thread can, and a signal that the parent process has us ignore stays ignored."""
    ours = signals if threading.current_thread() is threading.main_thread() else ()
    before = {each: signal.getsignal(each) for each in ours if signal.getsignal(each) != signal.SIG_IGN}
    for each in before:
        signal.signal(each, lambda number, _: handler(signal.Signals(number)))
    try:
        yield
    finally:
        for each, earlier in before.items():
            signal.signal(each, signal.SIG_DFL if earlier is None else earlier)
