"""How long a run's steps and saves take, so that it can stop and save before its time limit."""

import json
import logging
import math
import time
from contextlib import suppress
from threading import Lock
from typing import Literal

from nemo_rl.distributed.slurm_job import is_requeued
from nemo_rl.errors import RunError
from nemo_rl.runtime.lifecycle.settings import RunSettings
from nemo_rl.runtime.lifecycle.stopping import Stop
from nemo_rl.tracking.run_folder import replace_text

log = logging.getLogger("nemo_rl")

Phase = Literal["step", "validation", "save", "upload"]

_STORAGE_MARGIN = 1.5  # storage is shared, and has slow moments


class Timings:
    """The longest time that each phase has taken. Any thread may add to them.

    A run that has a deadline keeps them in a file beside its checkpoints, for its next start. That file is emptied
    when training begins and filled by the first save, so an empty one tells of a start that saved nothing.
    """

    def __init__(self, settings: RunSettings, stop: Stop) -> None:
        self._file = settings.save_dir / ".timings.json"
        self._stop = stop
        self._uploads = settings.checkpoint.url is not None
        self._lock = Lock()
        self._measured: dict[Phase, float] = {}
        self._remembered: dict[Phase, float] = {}  # each counts until this start has measured its own
        self._last_start_saved_nothing = False
        self._began_at = time.monotonic()

    def begin(self) -> None:
        """Take over the timings of the last start, as training begins."""
        self._began_at = time.monotonic()
        if not self._stop.can_run_out_of_time:
            return
        try:
            self._remembered = json.loads(self._file.read_bytes())
            self._last_start_saved_nothing = not self._remembered
        except (OSError, ValueError):
            self._last_start_saved_nothing = is_requeued()
        replace_text(self._file, "{}")
        if not self._uploads:
            self._remembered.pop("upload", None)
        elif "upload" not in self._remembered:
            self._remembered.pop("save", None)  # it is only a part of the time
        if self._last_start_saved_nothing and is_requeued():
            log.warning("This job's last start saved nothing. It is requeued at its time limit only if this one does.")
        else:
            self._stop.allow_requeue()

    def record(self, phase: Phase, seconds: float) -> None:
        """Record that a phase has ended after so many seconds."""
        with self._lock:
            self._measured[phase] = max(seconds, self._measured.get(phase, 0))
            if phase in ("save", "upload") and self._stop.can_run_out_of_time:
                with suppress(RunError):  # the next start is then only more careful
                    replace_text(self._file, json.dumps(self._remembered | self._measured))
        if phase == ("upload" if self._uploads else "save"):  # the next start may not have this disk
            self._stop.allow_requeue()

    def seconds_needed(self, *, validates: bool, is_saving: bool, uploads_left: int) -> float:
        """Estimate the time for one more step, its save and its upload, and for those that are under way."""
        with self._lock:
            known = self._remembered | self._measured
        training = known["step"]
        if validates:
            training += known.get("validation", 0)
        if "save" not in known and self._last_start_saved_nothing:
            return math.inf  # so it saves at once, which gives that save the most time
        if "save" not in known or (uploads_left and "upload" not in known):
            # No guess at the speed of storage would suit every site. This one brings the first save on at half time.
            return training + time.monotonic() - self._began_at
        saves = 2 if is_saving else 1
        storage = saves * known["save"] + (saves + uploads_left) * known.get("upload", 0)
        return training + _STORAGE_MARGIN * storage
