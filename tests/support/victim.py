"""A run of the `nemo-rl` command whose processes can be found and signalled."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

PATIENCE_SECONDS = 300


class Victim:
    def __init__(self, folder, algorithm, overrides):
        self.folder, self._marks, self._log = folder / "run", folder / "marks", folder / "output.txt"
        self._marks.mkdir(parents=True)
        options = [*overrides, f"logger.log_dir={self.folder}", "plugins=[tests.support.marking]"]
        self._command = [Path(sys.executable).with_name("nemo-rl"), algorithm, *options]
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()  # what it has started ends with it
        self.process.wait()

    def start(self):
        environment = os.environ | {"NRL_MARKS": str(self._marks), "PYTHONUNBUFFERED": "1"}
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=environment, start_new_session=True
            )

    @property
    def output(self):
        return self._log.read_text()

    @property
    def steps_taken(self):
        """With those that were done again."""
        return sum(line.startswith("step") for line in self.output.splitlines())

    def find(self, role):
        """The living processes of `driver`, `trainer`, `engine` or `reward`."""
        driver, found = psutil.Process(self.process.pid), []
        for process in driver.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                is_reward = role == "reward" and "reward_function" in " ".join(process.cmdline())
                is_marked = (self._marks / f"{role}.{process.pid}").exists()
                if (is_reward or is_marked) and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return [driver] if role == "driver" else found

    def wait_until(self, condition, pause=0.02):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (result := condition()):
            assert self.process.poll() is None, f"the run has ended:\n{self.output[-3000:]}"
            assert time.monotonic() < deadline, f"the run is stuck:\n{self.output[-3000:]}"
            time.sleep(pause)
        return result

    def wait_for_steps(self, count):
        target = self.steps_taken + count
        self.wait_until(lambda: self.steps_taken >= target)

    def finish(self, status=0):
        assert self.process.wait(PATIENCE_SECONDS) == status, self.output[-3000:]
