"""Being asked to stop: by a scheduler's signal, by Ctrl-C, or by the clock."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from nemo_rl.distributed.signals import STOP_SIGNALS
from nemo_rl.distributed.slurm_job import JobFolder, is_in_a_job, job_end_time
from nemo_rl.errors import Preempted

_ASK_SECONDS = 60  # between questions to Slurm, as a job's limit can be changed while it runs
_EXIT_SECONDS = 30  # for the workers to end, before the batch script cuts the job off 15 s short of its limit


class Stopped(KeyboardInterrupt):
    """Leaves a loop between two steps, after a save. It is no `Exception`, so that a loop cannot swallow it."""


class Stop:
    """Whether the run has been asked to stop, and by what."""

    def __init__(self, minutes: float | None) -> None:
        self.reason: str | None = None
        self.can_run_out_of_time = bool(minutes) or is_in_a_job()
        self._may_requeue = False
        self._deadline = time.monotonic() + 60 * minutes if minutes else math.inf
        # Slurm sets this from version 23.02 on, and only as the job starts. It serves until Slurm itself answers.
        self._job_end = float(os.environ.get("SLURM_JOB_END_TIME") or math.inf)
        self._asked_at = -math.inf

    @classmethod
    @contextmanager
    def listen(cls, minutes: float | None) -> Iterator["Stop"]:
        """Handle the stop signals within the block.

        Outside `deferred` there is nothing to save, so a signal ends the run at once.
        """
        stop = cls(minutes)
        try:
            with handling(stop._stop_now, *STOP_SIGNALS):
                yield stop
        except SystemExit as ending:
            if ending.code == signal.SIGTERM:  # from the handler that `ray.init` puts in place of ours
                raise Preempted from None
            raise

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Within the block a signal only sets `reason`, so that the step can be finished and saved."""
        with handling(self._stop_after_the_step, *STOP_SIGNALS, signal.SIGINT):
            yield

    def forget_ctrl_c(self) -> None:
        """Let a notebook go on with a run that it has interrupted."""
        if self.reason == "Ctrl-C":
            self.reason = None

    def limit_within(self, seconds: float) -> str | None:
        """Name the time limit that comes within so many seconds, if one does."""
        if _is_within(self._deadline - time.monotonic(), seconds):
            return "checkpoint.time_limit_minutes"
        if not is_in_a_job():
            return None
        seconds += _EXIT_SECONDS
        if time.monotonic() - self._asked_at >= _ASK_SECONDS or _is_within(self._job_end - time.time(), seconds):
            self._job_end = job_end_time() or self._job_end
            self._asked_at = time.monotonic()
        return "the job's time limit" if _is_within(self._job_end - time.time(), seconds) else None

    def allow_requeue(self) -> None:
        """Say that another start would get further. Only then is a job requeued when its time runs out."""
        if not self._may_requeue and (folder := JobFolder.current()):
            with suppress(OSError):  # the batch script may have ended
                folder.write("requeue", "allowed")
        self._may_requeue = True

    def leave(self) -> NoReturn:
        """Raise what ends the process with the status that fits the reason."""
        if self.reason == "Ctrl-C":
            raise KeyboardInterrupt
        if self.reason == "SIGUSR1" and is_in_a_job() and not self._may_requeue:
            # Requeued, it would only come here again. `except Exception` cannot swallow this on its way out.
            raise SystemExit("error: the job's time ran out before the run had got anywhere. Raise --time.")
        raise Preempted

    def _stop_now(self, received: signal.Signals) -> None:
        if not self.reason:  # or else the run is on its way out, and may be uploading its last checkpoint
            self.reason = received.name
            self.leave()

    def _stop_after_the_step(self, received: signal.Signals) -> None:
        is_ctrl_c = received == signal.SIGINT
        if is_ctrl_c and self.reason:
            raise KeyboardInterrupt
        if not self.reason:
            self.reason = "Ctrl-C" if is_ctrl_c else received.name
            message = f"\n{self.reason}: stopping after this step, with a save. Press Ctrl-C to stop at once.\n"
            with suppress(OSError):  # not through `print`, which this may have interrupted
                os.write(2, message.encode())


def _is_within(seconds_left: float, seconds: float) -> bool:
    return math.isfinite(seconds_left) and seconds_left <= seconds


@contextmanager
def handling(handler: Callable[[signal.Signals], None], *signals: signal.Signals) -> Iterator[None]:
    """Handle these signals within the block. One that the parent process told us to ignore stays ignored."""
    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        previous = {kind: signal.getsignal(kind) for kind in signals if signal.getsignal(kind) != signal.SIG_IGN}
    for kind in previous:
        signal.signal(kind, lambda number, _: handler(signal.Signals(number)))
    try:
        yield
    finally:
        for kind, earlier in previous.items():
            signal.signal(kind, signal.SIG_DFL if earlier is None else earlier)
