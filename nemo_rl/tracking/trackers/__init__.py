"""Each tracker's client runs in a process of its own and reads the run folder, so training never waits for one."""

import importlib.util
import json
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_rl.config.logger import LoggerConfig
from nemo_rl.config.masking import masks
from nemo_rl.distributed.signals import shielding_children
from nemo_rl.errors import UserError
from nemo_rl.extras import how_to_install
from nemo_rl.tracking.text import abridged
from nemo_rl.tracking.trackers.clients import FAILURE, Ending

log = logging.getLogger("nemo_rl")

# Clients report errors and usage to their makers, even when they are offline.
_PRIVATE = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
_FIRST_PAUSE_SECONDS = 60.0


def require_clients(options: LoggerConfig) -> None:
    """Refuse a tracker whose package is not installed."""
    for name in options.trackers:
        if not getattr(importlib.util.find_spec(name), "origin", None):  # a folder of that name has none
            raise UserError(f"logger.{name}.enabled: {name} is not installed. {how_to_install(name)}")


class Trackers:
    def __init__(self, options: LoggerConfig, log_dir: Path, shown: dict[str, Any]) -> None:
        """`shown` is the run's config as the trackers show it."""
        self._trackers = [_Tracker(name, options, log_dir, shown) for name in options.trackers]
        self._timeout = options.tracker_timeout

    def keep_running(self) -> None:
        for tracker in self._trackers:
            tracker.keep_running()

    def hang_up(self, ending: Ending) -> None:
        for tracker in self._trackers:
            tracker.hang_up(ending)

    def wait(self) -> None:
        deadline = time.monotonic() + self._timeout
        for tracker in self._trackers:
            tracker.wait(deadline)


def _extra_wandb_config(shown: dict[str, Any]) -> dict[str, Any]:
    """Return `logger.wandb.config` as it is saved. If it is one expression, it has no keys to show."""
    node: Any = shown
    for name in ("logger", "wandb", "config"):
        node = node[name]
        if not isinstance(node, dict):
            return {}
    return node


class _Tracker:
    def __init__(self, name: str, options: LoggerConfig, log_dir: Path, shown: dict[str, Any]) -> None:
        self._name = name
        self._options = options
        self._shown = shown
        self._output = log_dir / name / "output.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._next_start, self._pause = 0.0, _FIRST_PAUSE_SECONDS

    def keep_running(self) -> None:
        if self._process and self._process.poll() is not None:
            self.hang_up("failed")
            self._warn_of_failure(f"Training goes on, and it is tried again in {self._pause:g} s.")
            self._process, self._next_start, self._pause = None, time.monotonic() + self._pause, 2 * self._pause
        if not self._process and time.monotonic() >= self._next_start:
            try:
                self._start()
            except OSError as error:
                log.warning("Cannot start %s: %s", self._name, error)
                self._next_start = time.monotonic() + self._pause

    def hang_up(self, ending: Ending) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError), self._process.stdin as pipe:
                pipe.write(ending.encode())

    def wait(self, deadline: float) -> None:
        advice = "The same command sends the rest."
        if self._name == "swanlab":
            advice += " `swanlab sync` uploads what its client had taken and not yet sent."
        try:
            if self._process and self._process.wait(max(0, deadline - time.monotonic())):
                self._warn_of_failure(advice)
        except subprocess.TimeoutExpired:
            assert self._process
            os.killpg(self._process.pid, signal.SIGKILL)  # with the helpers that the client has started
            self._process.wait()
            log.warning("%s did not finish within logger.tracker_timeout. %s", self._name, advice)

    def _start(self) -> None:
        self._output.parent.mkdir(exist_ok=True)
        self._output.with_name(FAILURE).unlink(missing_ok=True)
        # With -P, a folder called `wandb` in the working folder is not taken for the package.
        command = [sys.executable, "-P", "-m", "nemo_rl.tracking.trackers.sender", str(self._output.parent.absolute())]
        with self._output.open("ab") as output, shielding_children():
            # It outlasts a scheduler's signals, Ctrl-C and a killed driver, for long enough to send the rest.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=_PRIVATE | os.environ,
                start_new_session=True,
            )
        assert self._process.stdin
        logger = self._options.model_dump(mode="json")  # the real values, which say where the run goes
        logger["wandb"]["config"] = _extra_wandb_config(self._shown)
        orders = {"config": self._shown, "logger": logger, "masks": masks()}
        self._process.stdin.write(json.dumps(orders).encode() + b"\n")
        self._process.stdin.flush()

    def _warn_of_failure(self, advice: str) -> None:
        assert self._process
        cause = f"it ended with status {self._process.returncode}"
        with suppress(OSError):
            cause = abridged(self._output.with_name(FAILURE).read_text(encoding="utf-8"))
        log.warning("%s has failed: %s\n%s Its output is in %s.", self._name, cause, advice, self._output)
