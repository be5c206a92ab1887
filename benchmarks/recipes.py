"""Run each recipe on the quick start's arithmetic task, print a table, and plot the curves in one picture."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib.pyplot as plt
from measuring import cpu_name

CONFIGS = Path(__file__).parents[1] / "examples" / "configs"
RECIPES = ["grpo_math", "dapo", "dr_grpo", "gspo", "cispo", "sapo", "rloo", "reinforce_plus_plus", "remax"]


def run(recipe: str, folder: Path, overrides: list[str]) -> list[dict[str, Any]]:
    """A run that has finished in this folder is only read."""
    if not (done := folder / "done").exists():
        command = [Path(sys.executable).with_name("nemo-rl"), "grpo", "--config", CONFIGS / f"{recipe}.yaml"]
        own = [f"logger.log_dir={folder}", "checkpoint.export_final=false", "checkpoint.save_optimizer=false"]
        subprocess.run([*command, *own, *overrides], check=True, stdout=sys.stderr)
        done.touch()
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def accuracies(rows: list[dict[str, Any]]) -> list[float]:
    """Of all that each step sampled, before any filter or penalty."""
    return [row.get("train/raw_reward", row["train/reward"]) for row in rows if row["step"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=RECIPES, choices=RECIPES)
    parser.add_argument("--folder", type=Path, default=Path("results/recipes"))
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    print(
        "| Recipe | Held out, before | After | Sampled in the first 3 steps | In the last 3 |\n|---" + "|--:" * 4 + "|"
    )
    for recipe in args.recipes:
        rows = run(recipe, args.folder / recipe, args.overrides)
        curve = accuracies(rows)
        figures = rows[0]["val/accuracy"], rows[-1]["val/accuracy"], fmean(curve[:3]), fmean(curve[-3:])
        print(f"| `{recipe}` | {' | '.join(f'{figure:.3f}' for figure in figures)} |", flush=True)
        smooth = [fmean(curve[max(0, end - 3) : end]) for end in range(1, len(curve) + 1)]
        axes.plot(range(1, len(curve) + 1), smooth, label=recipe)
    axes.set(xlabel="step", ylabel="sampled accuracy (mean of 3 steps)", ylim=(0, None))
    axes.locator_params("x", integer=True)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(args.folder / "recipes.png", dpi=110)
    print(f"\n{cpu_name()}\nCurves: {args.folder / 'recipes.png'}")


if __name__ == "__main__":
    main()
