"""Compare the GRPO step of nemo_rl with that of TRL on the CPU, and print a Markdown table.

Each side of each workload runs alone in a fresh process. Keep the machine otherwise idle.
"""

import argparse
from dataclasses import dataclass
from statistics import mean

from limit import best_rate, count_tokens, faster_precision, least_seconds
from measuring import conditions, run_alone
from workloads import MODEL, PRECISIONS, WORKLOADS, Step, data_file

SIDES = {"trl": "trl", "ours": "nemo_rl"}  # The package behind each grpo_<side>.py.
PASSES = 4  # sampling, forward, and backward twice


@dataclass(frozen=True)
class Result:
    steps: list[Step]
    peak_bytes: int
    least_seconds: float

    @property
    def seconds(self) -> float:
        return mean(step.seconds for step in self.steps)


def measure(side: str, workload: str, steps: int, precision: str) -> Result:
    options = f"--workload={workload}", f"--steps={steps}", f"--precision={precision}"
    (_warm_up, *counted), peak_bytes = run_alone(f"grpo_{side}.py", *options)
    prompts = WORKLOADS[workload].prompts(steps)[WORKLOADS[workload].prompts_per_step :]
    tokens = sum(map(count_tokens, prompts)) / len(counted), mean(step["response_tokens"] for step in counted)
    return Result([Step(**step) for step in counted], peak_bytes, least_seconds(*tokens, PASSES, precision))


def table(results: dict[tuple[str, str], Result]) -> str:
    lines = [
        "| Workload | Library | Seconds per step (range) | Response tokens | Of the limit | Peak GiB | Speed-up |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for (workload, side), result in results.items():
        seconds = [step.seconds for step in result.steps]
        baseline = results.get((workload, "trl"))
        cells = [
            f"`{workload}`",
            SIDES[side],
            f"{result.seconds:.1f} ({min(seconds):.1f} to {max(seconds):.1f})",
            f"{mean(step.response_tokens for step in result.steps):.0f}",
            f"{result.least_seconds / result.seconds:.0%}",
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
    data_file("gsm8k/train.jsonl")  # Fail now if the data is missing.

    precision = args.precision or faster_precision()
    results = {
        (workload, side): measure(side, workload, args.steps, precision)
        for workload in args.workloads
        for side in args.sides
    }
    print(table(results), end="\n\n")
    print(f"{MODEL} in {precision}, mean of {args.steps - 1} step(s) after one warm-up.")
    print(f"The limit is {best_rate(precision) / 1e9:.0f} GFLOP/s.")
    print(conditions([SIDES[side] for side in args.sides]))


if __name__ == "__main__":
    main()
