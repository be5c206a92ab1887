"""Compare SFT and DPO in nemo_rl with TRL's trainers on the CPU, and print a Markdown table.

TRL runs in the fastest of its settings that we tried, or in all of them. Keep the machine otherwise idle.
"""

import argparse

from limit import best_rate, count_tokens, faster_precision, least_seconds
from measuring import conditions, run_alone
from supervised_side import TRL_SETTINGS, in_trl_s_form, rows_of
from workloads import MODEL, PRECISIONS

PASSES = {"sft": 3, "dpo": 4}  # forward, backward twice, and the reference


def count(algorithm: str) -> tuple[int, int]:
    """The tokens of all prompts, and of all replies."""
    prompts = replies = 0
    for row in map(in_trl_s_form, rows_of(algorithm)):
        prompt = row.pop("prompt")
        prompts += count_tokens(prompt)
        replies += sum(count_tokens(prompt + reply) - count_tokens(prompt) for reply in row.values())
    return prompts, replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=TRL_SETTINGS, default=list(TRL_SETTINGS))
    parser.add_argument("--precision", choices=PRECISIONS, help="for both sides (default: the faster on this CPU)")
    parser.add_argument("--all-settings", action="store_true", help="also run TRL in those that were slower")
    args = parser.parse_args()
    precision = args.precision or faster_precision()
    lines = [
        "| Algorithm | Library | Seconds | Last loss | Of the limit | Peak GiB | Speed-up |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for algorithm in args.algorithms:
        options = f"--algorithm={algorithm}", f"--precision={precision}"
        results = {
            f"trl, {setting}": run_alone("supervised_side.py", *options, f"--trl={setting}")
            for setting in list(TRL_SETTINGS[algorithm])[: None if args.all_settings else 1]
        }
        fastest = min(result["seconds"] for result, _ in results.values())
        results["nemo_rl"] = run_alone("supervised_side.py", *options)
        least = least_seconds(*count(algorithm), PASSES[algorithm], precision)
        lines += [
            f"| {algorithm.upper()} | {name} | {result['seconds']:.1f} | {result['loss']:.4f} "
            f"| {least / result['seconds']:.0%} | {peak / 2**30:.1f} | {fastest / result['seconds']:.2f}x |"
            for name, (result, peak) in results.items()
        ]
    limit = f"The limit is {best_rate(precision) / 1e9:.0f} GFLOP/s."
    print(*lines, f"\n{MODEL} in {precision}. {limit}", conditions(["trl", "nemo_rl"]), sep="\n")


if __name__ == "__main__":
    main()
