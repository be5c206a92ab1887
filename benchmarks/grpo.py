"""Compare the GRPO step of nemo_rl with that of TRL on the CPU, and print a Markdown table.

Each side of each workload runs alone in a fresh process. Keep the machine otherwise idle.
"""

import argparse
import json
import os
import platform
import sys
import tempfile
import timeit
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import mean

import psutil
import torch
from workloads import MODEL, PRECISIONS, WORKLOADS, Step, gsm8k_path

SIDES = {"trl": "trl", "ours": "nemo_rl"}  # The package behind each grpo_<side>.py.
SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class Result:
    steps: list[Step]
    peak_bytes: int

    @property
    def seconds(self) -> float:
        return mean(step.seconds for step in self.steps)


def faster_precision() -> str:
    """The precision in which this CPU multiplies matrices faster."""

    def seconds(dtype: torch.dtype) -> float:
        inputs, weight = torch.randn(256, 576, dtype=dtype), torch.randn(1536, 576, dtype=dtype)
        return min(timeit.repeat(lambda: inputs @ weight.T, number=1, repeat=20))

    return "bf16" if seconds(torch.bfloat16) < seconds(torch.float32) else "fp32"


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


def measure(side: str, workload: str, steps: int, precision: str) -> Result:
    print(f"Running {workload} on {SIDES[side]}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "steps.json")
        script = Path(__file__).with_name(f"grpo_{side}.py")
        options = [f"--workload={workload}", f"--steps={steps}", f"--precision={precision}", f"--output={output}"]
        env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
        process = psutil.Popen([sys.executable, script, *options], stdout=sys.stderr, env=env)
        peak_bytes = wait_for_peak_memory(process)
        if status := process.wait():
            raise SystemExit(f"{script.name} failed on {workload} with exit status {status}")
        _warm_up, *counted = (Step(**step) for step in json.loads(output.read_text()))
    return Result(counted, peak_bytes)


def table(results: dict[tuple[str, str], Result]) -> str:
    lines = [
        "| Workload | Library | Seconds per step (range) | Response tokens per step | Peak memory (GiB) | Speed-up |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for (workload, side), result in results.items():
        seconds = [step.seconds for step in result.steps]
        baseline = results.get((workload, "trl"))
        cells = [
            f"`{workload}`",
            SIDES[side],
            f"{result.seconds:.1f} ({min(seconds):.1f} to {max(seconds):.1f})",
            f"{mean(step.response_tokens for step in result.steps):.0f}",
            f"{result.peak_bytes / 2**30:.1f}",
            f"{baseline.seconds / result.seconds:.2f}x" if baseline else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="including one warm-up, which is not counted (default: 3)")
    parser.add_argument("--precision", choices=PRECISIONS, help="for both sides (default: the faster on this CPU)")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, because the first is a warm-up")
    gsm8k_path()  # Fail now if the data is missing.

    precision = args.precision or faster_precision()
    packages = [*(SIDES[side] for side in args.sides), "torch", "transformers"]
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    results = {
        (workload, side): measure(side, workload, args.steps, precision)
        for workload in args.workloads
        for side in args.sides
    }
    print(table(results), end="\n\n")
    print(f"{MODEL} in {precision}, mean of {args.steps - 1} step(s) after one warm-up.")
    print(f"Memory is the PSS of the whole process tree, sampled every {SAMPLE_SECONDS} s.")
    print(f"{cpu_name()}, {torch.get_num_threads()} threads; Python {platform.python_version()}, {versions}.")


if __name__ == "__main__":
    main()
