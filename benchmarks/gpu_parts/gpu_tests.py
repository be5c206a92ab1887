"""The tests that are marked `gpu`, for as long as there is time."""

import os
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from gpu_parts.job import Job

MARKERS = "gpu and not slow and not sglang"  # SGLang's tests first download an environment of 9 GB
MOST_WORKERS = 8


class Tally:
    """A pytest plugin that reports after each test, since the part may be ended at any moment."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._counts = Counter(passed=0, failed=0, skipped=0)

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.passed and report.when != "call":
            return
        self._counts[report.outcome] += 1
        self._job.report("tests so far", dict(self._counts))
        if report.failed:
            print(f"\n----- {report.nodeid}\n{report.longreprtext}")
            errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
            self._job.report(report.nodeid, {"error": " ".join(errors)[:200]}, ok=False)

    pytest_collectreport = pytest_runtest_logreport


def run(job: Job) -> None:
    if job.rehearse:
        job.not_exercised("the tests themselves, which were collected and then skipped")
    os.chdir(Path(__file__).resolve().parents[2])
    os.environ.pop("CI", None)  # under which a missing package fails a test, rather than skip it
    options = ["-m", MARKERS, "-q", "-rs", "--tb=short", "--continue-on-collection-errors"]
    # The tests that need Ray watch the whole GPU's free memory, so they cannot share it.
    if find_spec("xdist") and not find_spec("ray"):
        os.environ["OMP_NUM_THREADS"] = "2"
        options.append(f"--numprocesses={max(1, min(MOST_WORKERS, os.cpu_count() // 2))}")
    status = pytest.main(options, plugins=[Tally(job)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {status!r}")
