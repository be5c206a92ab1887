"""Run the quick start on several seeds, and see how much of its gain remains with a generous token limit."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "run_grpo_math.py"
GENEROUS = 256


def accuracies(folder: Path, *overrides: str) -> list[float]:
    subprocess.run([sys.executable, EXAMPLE, f"logger.log_dir={folder}", *overrides], check=True, stdout=sys.stderr)
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row["val/accuracy"] for row in rows if "val/accuracy" in row]


def generous_accuracy(folder: Path, *overrides: str) -> float:
    """The validation after one step that changes nothing."""
    still = ["grpo.max_num_steps=1", "grpo.learning_rate=0", "grpo.val_at_start=false", "checkpoint.export_final=false"]
    return accuracies(folder, *still, f"grpo.val_generation.max_new_tokens={GENEROUS}", *overrides)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[42, 1, 2])
    lines = [
        f"| Seed | Seconds | Before | After | Before, {GENEROUS} tokens | After, {GENEROUS} tokens |",
        "|--:" * 6 + "|",
    ]
    seeds = parser.parse_args().seeds
    with tempfile.TemporaryDirectory() as scratch:
        base = generous_accuracy(Path(scratch, "base"))
        for seed in seeds:
            folder, start = Path(scratch, str(seed)), time.perf_counter()
            before, after = accuracies(folder, f"seed={seed}")
            seconds = time.perf_counter() - start
            tuned = generous_accuracy(folder / "generous", f"policy.model_name={folder / 'model'}")
            lines.append(f"| {seed} | {seconds:.0f} | {before:.3f} | {after:.3f} | {base:.3f} | {tuned:.3f} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
