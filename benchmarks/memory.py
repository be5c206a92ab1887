"""Compare the peak memory of SFT in nemo_rl and in TRL on the CPU, for full training, LoRA and QLoRA.

Both sides hold their weights and AdamW's state in the same precisions. TRL takes one row at a time, which is its
leanest setting, and nemo_rl has its default micro-batches. The first losses must agree. Later ones differ a little
with an adapter, because each side draws its own.
"""

import argparse

from measuring import conditions, run_alone
from memory_side import METHODS, ROWS_PER_STEP, STEPS
from workloads import MODEL, PRECISIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32", help="that both sides compute in")
    parser.add_argument("overrides", nargs="*", help="for nemo_rl, such as sft.micro_batch_size=1")
    args = parser.parse_args()

    lines = [
        "| Method | TRL's peak GiB | Ours | Ours / TRL's | TRL's losses | Ours |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for method in args.methods:
        options = f"--method={method}", f"--precision={args.precision}"
        their_losses, their_peak = run_alone("memory_side.py", *options, "--trl")
        our_losses, our_peak = run_alone("memory_side.py", *options, *args.overrides)
        peaks = f"{their_peak / 2**30:.2f} | {our_peak / 2**30:.2f} | {our_peak / their_peak:.2f}"
        losses = " | ".join(", ".join(f"{loss:.4f}" for loss in side) for side in (their_losses, our_losses))
        lines.append(f"| {METHODS[method]} | {peaks} | {losses} |")
    workload = f"{MODEL} in {args.precision}, {STEPS} steps of {ROWS_PER_STEP} rows."
    print(*lines, f"\n{workload}", conditions(["trl", "peft", "bitsandbytes", "nemo_rl"]), sep="\n")


if __name__ == "__main__":
    main()
