"""Time and memory of reading and tokenising a large file for SFT, by its number of rows."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from measuring import conditions, run_alone
from workloads import MODEL, data_file

REPLY_CHARACTERS = 200


def write_rows(path: Path, count: int) -> None:
    """One JSON list of Alpaca's rows over and over, each with its own number, and with short replies."""
    rows = json.loads(data_file("chat/alpaca.json").read_bytes())
    with path.open("w") as file:
        for number in range(count):
            row = rows[number % len(rows)]
            own = {
                "instruction": f"{number}. {row['instruction']}",
                "output": f"{number}. {row['output'][:REPLY_CHARACTERS]}",
            }
            file.write(("," if number else "[") + json.dumps(row | own) + "\n")
        file.write("]")


def load(path: Path) -> dict[str, float]:
    from nemo_rl import load_config
    from nemo_rl.runtime.plan.model import plan_model
    from nemo_rl.runtime.plan.planning import make_objective
    from nemo_rl.runtime.supervised.launch import prepare_examples

    overrides = [f"policy.model_name={MODEL}", f"data.dataset_name={path}", f"data.cache_dir={path}.cache"]
    config = load_config("sft", overrides=overrides)
    model, start = plan_model(config), time.perf_counter()
    examples = prepare_examples(config, model, make_objective(config))[0]
    return {"seconds": time.perf_counter() - start, "rows": len(examples)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)  # with --output, one measurement
    parser.add_argument("--output", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.file:
        args.output.write_text(json.dumps(load(args.file)))
        return
    lines = ["| Rows | File (MiB) | Seconds | Seconds from the cache | Peak memory (GiB) |", "|--:" * 5 + "|"]
    for count in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(path := Path(folder, "rows.json"), count)
            (first, peak), (again, _) = (run_alone("loading.py", f"--file={path}") for _ in range(2))
            cells = f"{first['rows']:,} | {path.stat().st_size >> 20} | {first['seconds']:.0f} | {again['seconds']:.0f}"
            lines.append(f"| {cells} | {peak / 2**30:.2f} |")
    print(*lines, "", conditions(["nemo_rl"]), sep="\n")


if __name__ == "__main__":
    main()
