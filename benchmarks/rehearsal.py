"""The time that `nemo-rl rehearse` takes for each GPU recipe, with stand-ins for the Hub's models and data.

It needs the project's folder on PYTHONPATH, and NEMO_RL_TEST_DATA to name the folder of public data.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from measuring import cpu_name

from tests.support.gpu_recipes import RECIPES, algorithm_of, write_stand_ins

SAMPLE_SECONDS = 0.25


def rehearse(recipe: Path, folder: Path, overrides: list[str]) -> str:
    """Rehearse one recipe in `folder`, and return its row of the table. The checklist goes to standard error."""
    command = [Path(sys.executable).with_name("nemo-rl"), "rehearse", algorithm_of(recipe), "--config", recipe]
    start = time.perf_counter()
    process = psutil.Popen([*command, *overrides], cwd=folder, stdout=sys.stderr, stdin=subprocess.DEVNULL)
    # Ray's workers are not waited for, so the system does not add their time to the command's.
    cpu_seconds: dict[psutil.Process, float] = {}
    peak_bytes = 0
    while process.poll() is None:
        resident = 0
        with suppress(psutil.Error):
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.Error):
                    cpu_seconds[member] = sum(member.cpu_times()[:2])
                    resident += member.memory_info().rss
        peak_bytes = max(peak_bytes, resident)
        time.sleep(SAMPLE_SECONDS)
    seconds = time.perf_counter() - start
    result = "failed" if process.returncode else "passed"
    return (
        f"| `{recipe.name}` | {result} | {seconds:.0f} | {sum(cpu_seconds.values()):.0f} | {peak_bytes / 2**30:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for every recipe")
    parser.add_argument("--recipes", nargs="+", choices=[recipe.stem for recipe in RECIPES], help="default: all")
    args = parser.parse_args()
    recipes = [recipe for recipe in RECIPES if recipe.stem in (args.recipes or [recipe.stem])]
    with tempfile.TemporaryDirectory() as folder:
        write_stand_ins(Path(folder), Path(os.environ["NEMO_RL_TEST_DATA"]), recipes)
        print("| Recipe | Result | Seconds | CPU seconds | Resident memory (GiB) |\n|---|---|--:|--:|--:|")
        for recipe in recipes:
            print(rehearse(recipe, Path(folder), args.overrides), flush=True)
    print(f"\n{cpu_name()}")


if __name__ == "__main__":
    main()
