"""Compare SFT and DPO in nemo_rl with TRL's trainers on the CPU, and print a Markdown table.

TRL runs in several settings, and its fastest is the baseline. Keep the machine otherwise idle.
"""

import argparse

from measuring import conditions, faster_precision, run_alone
from supervised_side import TRL_SETTINGS
from workloads import MODEL, PRECISIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=TRL_SETTINGS, default=list(TRL_SETTINGS))
    parser.add_argument("--precision", choices=PRECISIONS, help="for both sides (default: the faster on this CPU)")
    args = parser.parse_args()
    precision = args.precision or faster_precision()
    lines = [
        "| Algorithm | Library | Seconds | Last loss | Peak memory (GiB) | Speed-up |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for algorithm in args.algorithms:
        options = f"--algorithm={algorithm}", f"--precision={precision}"
        results = {
            f"trl, {setting}": run_alone("supervised_side.py", *options, f"--trl={setting}")
            for setting in TRL_SETTINGS[algorithm]
        }
        fastest = min(result["seconds"] for result, _ in results.values())
        results["nemo_rl"] = run_alone("supervised_side.py", *options)
        lines += [
            f"| {algorithm.upper()} | {name} | {result['seconds']:.1f} | {result['loss']:.4f} | {peak / 2**30:.1f} "
            f"| {fastest / result['seconds']:.2f}x |"
            for name, (result, peak) in results.items()
        ]
    print(*lines, f"\n{MODEL} in {precision}.", conditions(["trl", "nemo_rl"]), sep="\n")


if __name__ == "__main__":
    main()
