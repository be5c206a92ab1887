"""Compare the GRPO step of nemo_rl with that of TRL on the CPU, and print a Markdown table.

Each side of each workload runs alone in a fresh process. Keep the machine otherwise idle.
"""

import argparse
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import mean
from typing import NamedTuple
from unittest.mock import patch

from limit import best_rate, count_tokens, faster_precision, least_seconds
from measuring import conditions, run_alone
from workloads import MODEL, PRECISIONS, WORKLOADS, Step, data_file

PASSES = 4  # sampling, forward, and backward twice
# TRL is at its fastest on `few-shot` with one response in a micro-batch, which is what `long-group` asks for.
SAME_FOR_TRL = {"long-group": "few-shot"}


class Side(NamedTuple):
    name: str
    script: str
    compiled: bool = False
    checkout: Path | None = None

    @property
    def is_baseline(self) -> bool:
        return self.script == "grpo_trl.py" or self.checkout is not None


@dataclass(frozen=True)
class Result:
    steps: list[Step]
    peak_bytes: int

    @property
    def seconds(self) -> float:
        return mean(step.seconds for step in self.steps)

    @property
    def response_tokens(self) -> float:
        return mean(step.response_tokens for step in self.steps)

    @property
    def arithmetic(self) -> float | None:
        """The layers' products with the weights, as a multiple of those if each distinct token ran once."""
        distinct = sum(step.distinct_tokens for step in self.steps)
        computed = sum(step.sampling_tokens + (PASSES - 1) * step.training_tokens for step in self.steps)
        return computed / (PASSES * distinct) if distinct else None


def sides(workload: str, compiled: bool, other: Path | None) -> list[Side]:
    """TRL has no side for several turns, so there the baseline is another checkout."""
    if WORKLOADS[workload].turns > 1:
        baselines = [Side("the other checkout", "grpo_ours.py", checkout=other)] if other else []
    else:
        baselines = [Side("TRL", "grpo_trl.py")]
    chosen = [*baselines, Side("nemo_rl", "grpo_ours.py")]
    if compiled:
        chosen += [Side(f"{side.name}, compiled", side.script, True) for side in chosen if not side.checkout]
    return chosen


@cache
def measure(side: Side, workload: str, steps: int, precision: str) -> Result:
    options = [f"--workload={workload}", f"--steps={steps}", f"--precision={precision}"]
    if side.compiled:
        options.append("--compile")
    with patch.dict(os.environ, {"PYTHONPATH": str(side.checkout)} if side.checkout else {}):
        (_warm_up, *counted), peak_bytes = run_alone(side.script, *options)
    return Result([Step(**step) for step in counted], peak_bytes)


def limit_seconds(workload: str, result: Result, precision: str) -> float:
    """Return the least time for a step. With one turn each prompt counts once, and otherwise each distinct token."""
    if WORKLOADS[workload].turns > 1:
        others = mean(step.distinct_tokens for step in result.steps) - result.response_tokens
    else:
        prompts = WORKLOADS[workload].prompts(1 + len(result.steps))[WORKLOADS[workload].prompts_per_step :]
        others = sum(map(count_tokens, prompts)) / len(result.steps)
    return least_seconds(others, result.response_tokens, PASSES, precision)


def table_rows(workload: str, results: dict[Side, Result], precision: str) -> list[str]:
    baseline = min((result.seconds for side, result in results.items() if side.is_baseline), default=None)
    rows = []
    for side, result in results.items():
        seconds = [step.seconds for step in result.steps]
        turns = mean(step.turns for step in result.steps)
        cells = [
            f"`{workload}`, {turns:.1f} turns" if turns > 1 else f"`{workload}`",
            side.name,
            f"{result.seconds:.1f} ({min(seconds):.1f} to {max(seconds):.1f})",
            f"{result.response_tokens:.0f}",
            f"{result.arithmetic:.2f}" if result.arithmetic else "",
            f"{limit_seconds(workload, result, precision) / result.seconds:.0%}",
            f"{result.peak_bytes / 2**30:.1f}",
            f"{baseline / result.seconds:.2f}x" if baseline and not side.is_baseline else "",
        ]
        rows.append(f"| {' | '.join(cells)} |")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--compile", nargs="*", choices=WORKLOADS, default=["math"], help="with torch.compile too")
    parser.add_argument("--other", type=Path, help="another checkout of the project, as the baseline for `agent`")
    parser.add_argument("--only-ours", action="store_true", help="run no baseline")
    parser.add_argument("--steps", type=int, default=3, help="including one warm-up, which is not counted (default: 3)")
    parser.add_argument("--precision", choices=PRECISIONS, help="for both sides (default: the faster on this CPU)")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, because the first is a warm-up")
    data_file("gsm8k/train.jsonl")  # Fail now if the data is missing.

    precision = args.precision or faster_precision()
    print(f"{MODEL} in {precision}, mean of {args.steps - 1} step(s) after one warm-up.")
    print(f"The limit is {best_rate(precision) / 1e9:.0f} GFLOP/s.")
    print(conditions(["trl", "nemo_rl"]), end="\n\n")
    print("| Workload | Library | Seconds (range) | Sampled tokens | Arithmetic | Of the limit | Peak GiB | Speed-up |")
    print("|---|---|--:|--:|--:|--:|--:|--:|", flush=True)
    for workload in args.workloads:
        results = {}
        for side in sides(workload, workload in args.compile, args.other):
            if not (args.only_ours and side.is_baseline):
                same = SAME_FOR_TRL.get(workload, workload) if side.script == "grpo_trl.py" else workload
                results[side] = measure(side, same, args.steps, precision)
        print(*table_rows(workload, results, precision), sep="\n", flush=True)


if __name__ == "__main__":
    main()
