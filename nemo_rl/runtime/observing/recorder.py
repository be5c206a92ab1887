"""Recording each step's metrics in the run folder and the trackers, and checking them for signs of trouble."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_rl.errors import Preempted
from nemo_rl.metrics import Metrics
from nemo_rl.runtime.lifecycle.settings import RunSettings
from nemo_rl.tracking.console import Console
from nemo_rl.tracking.health import Health
from nemo_rl.tracking.report import write_report
from nemo_rl.tracking.run_folder import RunFolder
from nemo_rl.tracking.trackers import Trackers
from nemo_rl.tracking.trackers.clients import Ending

log = logging.getLogger("nemo_rl")


class Recorder:
    """Sends metrics to the run folder, the trackers and the health checks, and writes the final report."""

    def __init__(self, settings: RunSettings, folder: RunFolder) -> None:
        self._settings = settings
        self._folder = folder
        self._trackers = Trackers(settings.logger, settings.log_dir, settings.shown)
        self._health: Health | None = None

    @classmethod
    @contextmanager
    def open(cls, settings: RunSettings, folder: RunFolder, console: Console) -> Iterator["Recorder"]:
        """Open a recorder. However the run ends, it leaves a report, and its trackers get what it has logged."""
        console.write_to(folder.path)
        recorder = cls(settings, folder)
        try:
            yield recorder
        except KeyboardInterrupt:  # the trackers finish on their own
            recorder._end("stopped")
            raise
        except BaseException as error:
            recorder._end("stopped" if isinstance(error, Preempted) else "failed")
            recorder._trackers.wait()
            raise
        recorder._end("finished")
        recorder._trackers.wait()

    def begin(self) -> None:
        """Start the health checks and the trackers. The folder must hold this run's records up to its first step."""
        folder = self._folder
        self._health = Health(self._settings.algorithm, self._settings.values, folder.history(), folder.diagnoses())
        self._trackers.keep_running()

    def record(self, step: int, metrics: Metrics) -> None:
        """Log a step's metrics, and any new health warning."""
        assert self._health
        for finding in self._health.record(self._folder.log(step, metrics), self._folder.diagnoses()):
            log.error("%s", finding.message)
        self._trackers.keep_running()

    def summary(self) -> list[str]:
        """Return the lines for the run's last message: the warnings that were resolved, and the report's path."""
        if not self._health:
            return []
        lines = list(self._health.resolved_warnings())
        if self._settings.logger.report:
            lines.append(f"Report: {self._folder.report}")
        return lines

    def _end(self, ending: Ending) -> None:
        self._trackers.hang_up(ending)
        if not self._health:
            return
        for warning in self._health.active_warnings():
            log.error("%s", warning)
        if self._settings.logger.report:
            try:
                write_report([self._folder.path], self._folder.report)
            except Exception as error:  # the run's own outcome matters more
                log.warning("The report was not written: %s", error)
