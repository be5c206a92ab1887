"""Running one side of a benchmark alone, and saying on what."""

import json
import os
import platform
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

SAMPLE_SECONDS = 0.1


def run_alone(script: str, *options: str, on_gpu: bool = False) -> tuple[Any, int]:
    """Run a script beside this one in a fresh process. Return the JSON that it wrote, and a CPU run's peak memory."""
    print("Running", script, *options, file=sys.stderr)
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "result.json")
        command = [sys.executable, Path(__file__).with_name(script), *options, f"--output={output}"]
        env = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
        process = psutil.Popen(command, stdout=sys.stderr, env=env)
        peak_bytes = 0 if on_gpu else wait_for_peak_memory(process)
        if status := process.wait():
            raise SystemExit(f"{script} failed with exit status {status}")
        return json.loads(output.read_text()), peak_bytes


def versions(packages: Sequence[str]) -> str:
    named = ", ".join(f"{package} {version(package)}" for package in [*packages, "torch", "transformers"])
    return f"Python {platform.python_version()}, {named}"


def conditions(packages: Sequence[str]) -> str:
    return (
        f"Memory is the PSS of the whole process tree, sampled every {SAMPLE_SECONDS} s.\n"
        f"{cpu_name()}, {torch.get_num_threads()} threads; {versions(packages)}."
    )


def cpu_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def wait_for_peak_memory(process: psutil.Popen) -> int:
    """Wait for `process`, and return the peak proportional set size (PSS) of it and its descendants.

    PSS counts a page that they share once. Reading it is slow enough to disturb the timings, so it is read only
    when their resident set size (RSS) reaches a new high.
    """
    peak_rss = peak_pss = 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            tree = [process, *process.children(recursive=True)]
            sizes = {member: member.memory_info().rss for member in tree}
            if (rss := sum(sizes.values())) > peak_rss:
                # A zombie has no pages, and reading its PSS fails.
                pss = sum(member.memory_full_info().pss for member, size in sizes.items() if size)
                peak_rss, peak_pss = rss, max(peak_pss, pss)
        with suppress(psutil.TimeoutExpired):
            process.wait(SAMPLE_SECONDS)
    return peak_pss


class Meter:
    """The kernel's own high-water mark of this process's resident memory, above what it held at the start."""

    def __init__(self) -> None:
        self._start = 0
        self.peak()
        self._start = self.peak()

    def peak(self) -> int:
        """Since the last call."""
        peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10
        Path("/proc/self/clear_refs").write_text("5")
        return peak - self._start


class Metered:
    """Gives a worker a meter."""

    def begin(self) -> None:
        self._meter = Meter()

    def peak(self) -> int:
        return self._meter.peak()
