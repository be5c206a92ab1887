"""Compare two evaluations of the same rows, with a paired confidence interval for each difference."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_rl.tracking.text import printable

if TYPE_CHECKING:
    from nemo_rl.runtime.evaluation.comparison import Difference


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, metavar="A", help="the folder that `nemo-rl eval` wrote for one model")
    parser.add_argument("second", type=Path, metavar="B", help="that of the other")


def run(args: argparse.Namespace) -> None:
    from nemo_rl.runtime.evaluation.comparison import compare

    differences = compare(args.first, args.second)
    table = [["", "A", "B", "B - A", "rows", "95% interval"]]
    table += [[name.removeprefix("val/"), *_cells(difference)] for name, difference in differences.items()]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [f"A: {args.first}", f"B: {args.second}", ""]
    for name, *numbers, interval in table:
        lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), interval]))
    if any(line.endswith("*") for line in lines[3:]):
        lines += ["", "* The interval does not include 0."]
    print(printable("\n".join(lines)))


def _cells(figure: "Difference") -> list[str]:
    interval = f"none: {figure.remark}"
    if figure.interval:
        low, high = figure.interval
        interval = f"{low:+.4g} to {high:+.4g}" + ("" if low <= 0 <= high else " *")
    return [
        f"{figure.first:.5g}",
        f"{figure.second:.5g}",
        f"{figure.difference:+.4g}",
        str(figure.rows or ""),
        interval,
    ]
