"""Asynchronous against synchronous GRPO on the quick start's task: samples per second, and what is learned."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from measuring import cpu_name

HERE = Path(__file__).parent
STALENESS, STEPS, PROMPTS, RESPONSES = 2, 15, 4, 8
APART = "generation.cluster.workers_per_node=1"
WAYS = {
    "synchronous, in one process": [],
    "synchronous, one trainer and one engine": [APART],
    f"`max_staleness: {STALENESS}`, one trainer and one engine": [APART, f"grpo.max_staleness={STALENESS}"],
}


def run(*overrides: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, HERE.parent / "examples" / "run_grpo_math.py", f"logger.log_dir={folder}"]
        options = ["cluster.gpus_per_node=0", "checkpoint.export_final=false", *overrides]
        subprocess.run([*command, *options], check=True, stdout=sys.stderr)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def speed() -> list[str]:
    options = [f"grpo.env.reward={HERE}/slow_reward.py:reward", "grpo.env.reward_timeout=300"]
    options += [f"grpo.env.num_workers={PROMPTS * RESPONSES}", f"grpo.num_prompts_per_step={PROMPTS}"]
    options += [f"grpo.max_num_steps={STEPS}", "grpo.learning_rate=1e-7", "data.val_dataset_key=null"]
    lines = ["| Run | Samples per second | Trainer idle | Engine idle |", "|---|--:|--:|--:|"]
    for name, overrides in WAYS.items():
        # The first steps fill the buffer, and the last ones sample nothing.
        rows = run(*options, *overrides)[STALENESS + 1 : -STALENESS]
        step, trainer, engine = (
            fmean(r[f"time/{key}"] for r in rows) for key in ("step", "trainer_idle", "engine_idle")
        )
        lines.append(f"| {name} | {PROMPTS * RESPONSES / step:.2f} | {trainer / step:.0%} | {engine / step:.0%} |")
    return lines


def learning(seeds: list[int]) -> list[str]:
    lines = [f"| Seed | Before | After, staleness 0 | After, staleness {STALENESS} | Oldest token |", "|--:" * 5 + "|"]
    for seed in seeds:
        fresh, stale = (run(f"seed={seed}", f"grpo.max_staleness={bound}") for bound in (0, STALENESS))
        accuracies = " | ".join(f"{row['val/accuracy']:.3f}" for row in (fresh[0], fresh[-1], stale[-1]))
        lines.append(f"| {seed} | {accuracies} | {max(row['train/staleness_max'] for row in stale[1:])} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "learning"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[42, 1, 2])
    args = parser.parse_args()
    print(*(speed() if args.what == "speed" else learning(args.seeds)), f"\n{cpu_name()}", sep="\n")


if __name__ == "__main__":
    main()
