"""Taking each step's metrics to the run folder, the trackers and the watch on the run's health."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_rl.config.run import RunConfig
from nemo_rl.errors import RunError, UserError
from nemo_rl.metrics import Metrics
from nemo_rl.tracking.console import Console
from nemo_rl.tracking.health import Health
from nemo_rl.tracking.report import write_report
from nemo_rl.tracking.run_folder import RunFolder
from nemo_rl.tracking.trackers import Trackers

log = logging.getLogger("nemo_rl")


class Recorder:
    def __init__(self, config: RunConfig, folder: RunFolder) -> None:
        self._config, self._folder, self._trackers = config, folder, Trackers(config)
        self._health: Health | None = None

    @classmethod
    @contextmanager
    def open(cls, config: RunConfig, folder: RunFolder, console: Console) -> Iterator["Recorder"]:
        """However a run ends once it has begun, it leaves a report, and its trackers get what it has logged."""
        console.write_to(folder.path)
        recorder, succeeded = cls(config, folder), False
        try:
            yield recorder
            succeeded = True
        finally:
            if recorder._health and config.logger.report:
                recorder._write_report()
            recorder._trackers.close(succeeded)

    def begin(self) -> None:
        """The folder now holds this run's records, up to the step that it goes on from."""
        self._health = Health(self._config.algorithm, self._config.model_dump())
        for row in self._folder.history():
            self._health.note(row)
        self._trackers.keep_running()

    def record(self, step: int, metrics: Metrics) -> None:
        assert self._health
        for finding in self._health.note(self._folder.log(step, metrics)):
            log.error("%s", finding.message)
        self._trackers.keep_running()

    def summary(self) -> list[str]:
        has_report = self._health and self._config.logger.report
        return [
            *(self._health.summary() if self._health else ()),
            *[f"Report: {self._folder.report}"] * bool(has_report),
        ]

    def _write_report(self) -> None:
        try:
            write_report([self._folder.path], self._folder.report)
        except (OSError, RunError, UserError) as error:
            log.warning("The report was not written: %s", error)
