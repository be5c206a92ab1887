"""Time the quick start on several seeds, and see how much of its gain remains with a generous token limit."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nemo_rl.tracking.run_folder import RunFolder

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
    columns = "Seed", "Sampling (s)", "Step 1 (s)", "End (s)", "Before", "After", f"After, {GENEROUS} tokens"
    lines = [f"| {' | '.join(columns)} |", "|--:" * len(columns) + "|"]
    seeds = parser.parse_args().seeds
    with tempfile.TemporaryDirectory() as scratch:
        base = generous_accuracy(Path(scratch, "base"))
        for seed in seeds:
            folder, start = Path(scratch, str(seed)), time.time()
            before, after = accuracies(folder, f"seed={seed}")
            # The first is written once the models have loaded, and the second when the first validation ends.
            written = folder / "config.yaml", RunFolder(folder).rows_at("validation", 0)
            moments = [*(path.stat().st_mtime for path in written), time.time()]
            seconds = " | ".join(f"{moment - start:.0f}" for moment in moments)
            tuned = generous_accuracy(folder / "generous", f"policy.model_name={folder / 'model'}")
            lines.append(f"| {seed} | {seconds} | {before:.3f} | {after:.3f} | {tuned:.3f} |")
    print(*lines, f"\nBefore, with {GENEROUS} tokens: {base:.3f}", sep="\n")


if __name__ == "__main__":
    main()
