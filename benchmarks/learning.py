"""Teach the quick start's sums with nemo_rl and with TRL, and plot held-out accuracy against steps and minutes.

Each run is alone in a fresh process, and the sides take turns.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt
from learning_side import SIDES, Point
from limit import faster_precision
from measuring import cpu_name, run_alone, versions
from workloads import MODEL, PRECISIONS

Curves = dict[str, list[list[Point]]]  # by side, one for each seed


def curve(side: str, seed: int, args: argparse.Namespace) -> list[Point]:
    path = args.folder / f"{side}-{args.precision}-{args.steps}-steps-seed-{seed}.json"
    if not (args.resume and path.exists()):
        options = f"--side={side}", f"--seed={seed}", f"--steps={args.steps}", f"--precision={args.precision}"
        path.write_text(json.dumps(run_alone("learning_side.py", *options)[0]))
    return [Point(*point) for point in json.loads(path.read_text())]


def plot(curves: Curves, path: Path) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
    for axes, field, label in zip(panels, ("step", "minutes"), ("step", "minutes of training"), strict=True):
        for colour, (side, runs) in zip(("tab:blue", "tab:orange"), curves.items(), strict=False):
            for index, run in enumerate(runs):
                along, name = [getattr(point, field) for point in run], None if index else SIDES[side]
                axes.plot(along, [point.accuracy for point in run], ".-", color=colour, alpha=0.8, label=name)
        axes.set(xlabel=label, ylim=(0, 1))
    panels[0].set(ylabel="held-out accuracy")
    panels[0].locator_params("x", integer=True)
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[42, 1, 2])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--precision", choices=PRECISIONS, help="for both sides (default: the faster on this CPU)")
    parser.add_argument("--folder", type=Path, default=Path("results/learning"))
    parser.add_argument("--resume", action="store_true", help="keep the runs that are in the folder")
    args = parser.parse_args()
    args.precision = args.precision or faster_precision()
    args.folder.mkdir(parents=True, exist_ok=True)
    curves: Curves = {side: [] for side in args.sides}
    for seed in args.seeds:
        for side in args.sides:
            curves[side].append(curve(side, seed, args))
    plot(curves, args.folder / "learning.png")
    print("| Library | Step | Minutes | Accuracy (range) |\n|---|--:|--:|--:|")
    for side, runs in curves.items():
        for points in zip(*runs, strict=True):
            steps, minutes, scores = zip(*points, strict=True)
            spread = f"{fmean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})"
            print(f"| {SIDES[side]} | {steps[0]} | {fmean(minutes):.1f} | {spread} |")
    print(f"\n{MODEL} in {args.precision}. {cpu_name()}; {versions(['nemo_rl', 'trl'])}.")
    print(f"Curves: {args.folder / 'learning.png'}")


if __name__ == "__main__":
    main()
