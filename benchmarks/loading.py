"""Time and memory of preparing a large file's rows, at the first launch and from the cache, by the number of rows."""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from measuring import conditions, run_alone
from workloads import MODEL, data_file

REPLY_CHARACTERS = 200
ROWS_PER_STEP = 32
VAL_FRACTION = 0.01
# What each kind of row is prepared for. Short plain texts need no chat template, and so have the quickest first launch.
ALGORITHMS = {"chats": "sft", "pairs": "dpo", "prompts": "grpo", "short-texts": "sft"}


def make_rows(kind: str, count: int) -> Iterator[dict[str, Any]]:
    """Yield Alpaca's rows over and over, each with its own number, and with short replies."""
    rows = json.loads(data_file("chat/alpaca.json").read_bytes())
    for number in range(count):
        row = rows[number % len(rows)]
        prompt = {"instruction": f"{number}. {row['instruction']}", "input": row["input"]}
        reply = f"{number}. {row['output'][:REPLY_CHARACTERS]}"
        if kind == "chats":
            yield prompt | {"output": reply}
        elif kind == "pairs":
            yield prompt | {"chosen": reply, "rejected": "I do not know."}
        elif kind == "prompts":
            yield prompt | {"answer": str(number)}
        else:
            yield {"text": reply[:24]}


def write_rows(path: Path, kind: str, count: int) -> None:
    """Write the rows as one JSON list."""
    with path.open("w") as file:
        for number, row in enumerate(make_rows(kind, count)):
            file.write(("," if number else "[") + json.dumps(row) + "\n")
        file.write("]")


def prepare(path: Path, algorithm: str) -> dict[str, float]:
    """Time all that a launch does with its rows, until it has those of its first step."""
    from nemo_rl import load_config
    from nemo_rl.data.disk_list import DiskList
    from nemo_rl.runtime.evaluation.inputs import read_prompts
    from nemo_rl.runtime.plan.model import plan_model
    from nemo_rl.runtime.plan.planning import make_objective
    from nemo_rl.runtime.plan.sampling import open_rewards, plan_renderer
    from nemo_rl.runtime.plan.steps import plan_order
    from nemo_rl.runtime.supervised.launch import prepare_examples

    data = {"dataset_name": str(path), "cache_dir": f"{path}.cache", "val_fraction": VAL_FRACTION}
    config = load_config(algorithm, overrides={"policy.model_name": MODEL, "data": data})
    with ExitStack() as stack:
        if config.generates:
            rewards = stack.enter_context(open_rewards(config))
            rewards.check_rows(DiskList())  # waits for the reward's process, which takes as long for any rows
        model = plan_model(config)
        start = time.perf_counter()
        if config.generates:
            renderer = plan_renderer(config, model)
            rows = read_prompts(config, model.template)
            records, held_out = (renderer.within_limit(own.table, key) for key, own in rows.items())
            rewards.check(records, held_out)
            list(records.select(plan_order(config, records, ROWS_PER_STEP, "").next_step()))
        else:
            examples, held_out, _ = prepare_examples(config, model, make_objective(config))
            records = examples.records
            _ = held_out.fingerprint
            examples.batch(plan_order(config, records, ROWS_PER_STEP, "").next_step())
        return {"seconds": time.perf_counter() - start, "rows": len(records) + len(held_out)}


def measure(kind: str, count: int) -> str:
    """Launch twice on a new file, and return a line of the table."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.json")
        write_rows(path, kind, count)
        first, first_peak = run_alone("loading.py", f"--file={path}", f"--kinds={kind}")
        again, again_peak = run_alone("loading.py", f"--file={path}", f"--kinds={kind}")
        cache_bytes = sum(file.stat().st_size for file in Path(f"{path}.cache").iterdir())
        cells = [kind, f"{first['rows']:,}", f"{path.stat().st_size >> 20}", f"{cache_bytes >> 20}"]
    cells += [f"{first['seconds']:.0f}", f"{first_peak / 2**30:.2f}", f"{again['seconds']:.1f}"]
    cells.append(f"{again_peak / 2**30:.2f}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--kinds", nargs="+", choices=ALGORITHMS, default=["chats"], help="of rows")
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)  # with --output, one measurement
    parser.add_argument("--output", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.file:
        args.output.write_text(json.dumps(prepare(args.file, ALGORITHMS[args.kinds[0]])))
        return
    lines = [
        "| Kind | Rows | File (MiB) | Cache (MiB) | First launch (s) | Its peak (GiB) | Cached (s) | Its peak (GiB) |",
        "|---" + "|--:" * 7 + "|",
    ]
    lines += [measure(kind, count) for kind in args.kinds for count in args.rows]
    print(*lines, "", conditions(["nemo_rl"]), sep="\n")


if __name__ == "__main__":
    main()
