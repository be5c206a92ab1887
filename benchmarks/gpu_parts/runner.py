"""Running parts one after another, each in a process of its own, until a deadline."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from gpu_parts.job import Job
from gpu_parts.report import write_report

PASSED, FAILED, OUT_OF_TIME, NOT_STARTED = "passed", "failed", "out of time", "not started"
RESERVE_SECONDS = 5  # of the budget, in which the last part is ended and the scratch folder removed


@dataclass(frozen=True)
class Part:
    name: str
    target: str  # `MODULE:FUNCTION`
    seconds: float  # at most
    arguments: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    as_time_allows: bool = False  # it is no failure if time runs out


def run_parts(parts: Sequence[Part], job: Job, deadline: float) -> bool:
    """Run the parts in order until `deadline`, by `time.monotonic`, and return whether all is well."""
    job.folder.mkdir(parents=True, exist_ok=True)
    for file in (job.results_file, job.log_file):
        file.write_text("")
    all_is_well = True
    with ExitStack() as stack:
        processes: dict[str, PartProcess] = {}
        for index, part in enumerate(parts):
            start = time.monotonic()
            own = replace(job, part=part.name, seconds=min(part.seconds, deadline - RESERVE_SECONDS - start))
            status, reason = NOT_STARTED, "the budget was spent"
            if own.seconds > 0:
                # Imports take as long as many a part's work, so the next part does them while this one runs.
                for each in parts[index : index + 2]:
                    if each.name not in processes:
                        processes[each.name] = PartProcess(each, job.scratch)
                        stack.callback(processes[each.name].end)
                status, reason = processes[part.name].run(own)

            seconds = time.monotonic() - start
            own.write("status", status=status, reason=reason, seconds=seconds)
            write_report(job)
            print(f"{part.name}: {status} ({seconds:.0f} s) {reason}", flush=True)
            if status == FAILED or (status != PASSED and not part.as_time_allows):
                all_is_well = False
    return all_is_well


class PartProcess:
    """Starts at once, and runs its part when it is told to."""

    def __init__(self, part: Part, scratch: Path) -> None:
        self._part = part
        self._output = scratch / f"{part.name}.log"
        self._has_ended = False
        paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
        with self._output.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "gpu_parts.worker", part.target],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | part.env | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
                start_new_session=True,
            )

    def run(self, job: Job) -> tuple[str, str]:
        """Run the part for at most `job.seconds`, and return its status and the reason for that."""
        timed_out = False
        try:
            self._process.communicate(pickle.dumps((job, self._part.arguments)), timeout=job.seconds)
        except subprocess.TimeoutExpired:
            timed_out = True
        finally:
            self.end()
            output = self._output.read_text(errors="replace")
            with job.log_file.open("a") as log:
                log.write(f"===== {job.part} =====\n{output}\n")

        wrong = [result["name"] for result in job.read("result") if result["part"] == job.part and not result["ok"]]
        if wrong:
            return FAILED, "wrong: " + "; ".join(dict.fromkeys(wrong))[:300]
        if timed_out:
            return OUT_OF_TIME, f"ended after {job.seconds:.0f} s"
        if self._process.returncode < 0:
            return FAILED, signal.strsignal(-self._process.returncode) or "killed"
        if self._process.returncode:
            return FAILED, _last_error(output)
        return PASSED, ""

    def end(self) -> None:
        """Kill the process and all that it has started, so that none of them keeps the GPU's memory."""
        if self._has_ended:
            return
        self._has_ended = True
        if self._process.poll() is None:
            for child in psutil.Process(self._process.pid).children(recursive=True):  # some leave its group
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that hangs in the driver cannot be killed
            self._process.communicate(timeout=RESERVE_SECONDS / 2)


def _last_error(output: str) -> str:
    """Return the first line of the last traceback's exception."""
    lines = output.rpartition("Traceback (most recent call last):")[2].splitlines()
    return next((line[:300] for line in lines if line and not line.startswith(" ")), "it printed nothing")
