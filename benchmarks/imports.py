"""How many of the CUDA text recipes in a checkout of NeMo RL, verl or SkyRL import, and whether they then rehearse.

A recipe is any file that `LIBRARIES` lists, except: a YAML file with no algorithm's section and no `defaults:`, a
file whose name says that it only serves or prepares, and a file whose path or data says that it is for other
hardware, or for images, video or sound. It counts as importing if `nemo-rl import` writes a config that loads, with no
`--accept`, and with nothing given but the paths that it asks for.

`--rehearse` needs the project's folder on PYTHONPATH, and NEMO_RL_TEST_DATA to name the folder of public data.
A recipe for NeMo Gym also needs Gym's command `gym` on the PATH.
"""

import argparse
import io
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import chdir, redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

from nemo_rl import load_config
from nemo_rl.cli import main as command


class Library(NamedTuple):
    """Which files of a checkout are recipes."""

    marker: str  # a file or folder that only this library's checkout has
    files: tuple[str, ...]  # globs


LIBRARIES = {
    "NeMo RL": Library("examples/configs/recipes", ("examples/**/*.yaml",)),
    "verl": Library("verl/trainer", ("examples/**/*.sh", "verl/experimental/**/*.sh")),
    "SkyRL": Library("skyrl-gym", ("examples/**/*.sh",)),
}
HAS_AN_ALGORITHM = re.compile(r"(?m)^(defaults|grpo|ppo|sft|dpo|rm|distillation|eval):")
ONLY_HELPS = re.compile(r"(^|_)(serve|servers?|prepare|prefetch|setup|cleanup|retrieval)(_|$)")
READS_IMAGES = re.compile(r"/geo3k|\bdata\.image_key=")
NOT_CUDA_TEXT = re.compile(
    r"(?<![a-z])(npu|ascend|amd|rocm|a?vlm|omni|audio|mmau|video|visgym|geo3k|geometry3k|minicpm_o|glm4_1v)(?![a-z])"
    r"|vl[_-]"
)
ASKS_FOR_A_PATH = re.compile(
    r"((?:\S*[._])?(?:paths?|urls?|files?|dir|data|datasets|model_name|dataset_name))"
    r"(?: needs |: .* Give it with )"
)
NAMES_A_MODEL = re.compile(r'(?m)^  (\S+) -> .*?\b[\w.]+\.(?:model_name|tokenizer_name)="([^"]+)"')
NAMES_A_REWARD_MODEL = re.compile(r'(?m)^  (\S+model[._](?:path|name)) -> .*?\.reward="model:([^"]+)"')
# NeMo Gym's agents for SWE-bench and SkyRL's OpenEnv start containers, and OpenReward is a hosted service.
NEEDS_A_SERVICE = re.compile(r"swe_agents/configs/|train_integrations/(openenv|openreward)/")
REHEARSED = 10


class Outcome(NamedTuple):
    """What came of importing one recipe."""

    error: str  # empty if it imports
    report: str
    paths: list[str]  # the overrides that gave the paths which it asked for


def find_recipes(library: Library) -> list[Path]:
    """Return the CUDA text recipes of the checkout in the working folder."""
    files = sorted({path for pattern in library.files for path in Path().glob(pattern)})
    return [path for path in files if is_a_cuda_text_recipe(path)]


def is_a_cuda_text_recipe(path: Path) -> bool:
    text = re.sub(r"(?m)^\s*#.*", "", path.read_text(encoding="utf-8"))
    if path.suffix == ".yaml" and not HAS_AN_ALGORITHM.search(text):
        return False
    return not (ONLY_HELPS.search(path.stem) or NOT_CUDA_TEXT.search(str(path).lower()) or READS_IMAGES.search(text))


def import_recipe(recipe: Path, output: Path, overrides: Sequence[str] = ()) -> Outcome:
    """Import a recipe, and make up each path that it asks for."""
    paths: list[str] = []
    while True:
        with redirect_stderr(io.StringIO()) as said:
            status = command(["import", str(recipe), *paths, *overrides, "-o", str(output), "--force"])
        report, _, error = f"\n{said.getvalue()}".partition("\nerror: ")
        if not status:
            keys = re.findall(r"\$\{oc\.env:(\w+_API_KEY)", output.read_text(encoding="utf-8"))
            with patch.dict(os.environ, dict.fromkeys(keys, "made-up")):  # such as a judge's, which the user sets
                load_config(algorithm_of(output), output)
            return Outcome("", report, paths)
        asked = [match[1] for line in error.splitlines() if (match := ASKS_FOR_A_PATH.match(line))]
        new = [f"{key}=/mine/{key}" for key in asked if f"{key}=/mine/{key}" not in paths]
        if not new:
            return Outcome(error.strip(), report, paths)
        paths += new


def algorithm_of(config: Path) -> str:
    """Return the algorithm in the command that an imported config begins with."""
    return config.read_text(encoding="utf-8").split()[2]


def causes(error: str) -> set[str]:
    """Return each unsupported key of an error, and each of its other lines without what is particular to a recipe."""
    found = set()
    for line in error.splitlines():
        if unsupported := re.match(r"unsupported: (.*)\. To go without", line):
            found |= set(unsupported[1].split(", "))
        else:
            found.add(re.sub(r"\S+\.(sh|yaml)\b|\b\d+\b", "_", line)[:160])
    return found


def print_counts(outcomes: dict[Path, Outcome]) -> None:
    failed = {path: outcome.error for path, outcome in outcomes.items() if outcome.error}
    for path, error in failed.items():
        print(f"{path}: {' '.join(re.sub(r'To go without.*', '', error).split()):.400}")

    print("\nRecipes  Cause")
    for cause, count in Counter(cause for error in failed.values() for cause in causes(error)).most_common():
        print(f"{count:7}  {cause}")

    folders = defaultdict(list)
    for path in outcomes:
        folders[Path(*path.parent.parts[:2])].append(path not in failed)
    print("\nImport    Folder")
    for folder, results in folders.items():
        print(f"{sum(results):3} of {len(results):<3}  {folder}")

    imported = [outcome for outcome in outcomes.values() if not outcome.error]
    share = len(imported) / len(outcomes)
    asking = sum(bool(outcome.paths) for outcome in imported)
    print(f"\n{len(imported)} of {len(outcomes)} import ({share:.1%}), {asking} of them once their paths are given")


def choose_recipe(recipes: list[Path], number: int, output: Path) -> tuple[Path, Outcome]:
    """Return the first recipe, from the middle of a tenth of them all, that imports and needs no outside service."""
    middle = (2 * number - 1) * len(recipes) // (2 * REHEARSED)
    for recipe in recipes[middle:] + recipes[:middle]:
        outcome = import_recipe(recipe, output)
        if not (outcome.error or NEEDS_A_SERVICE.search(output.read_text(encoding="utf-8"))):
            return recipe, outcome
    sys.exit("None of the recipes imports.")


def models_in(report: str) -> list[tuple[str, str]]:
    """Return each of a recipe's keys that names a model, with that name."""
    return NAMES_A_MODEL.findall(report) + NAMES_A_REWARD_MODEL.findall(report)


def rehearse(recipe: Path, outcome: Outcome, folder: Path) -> str:
    """Rehearse a recipe on stand-ins for its models and its data, and return the result. The checklist is printed."""
    from tests.support.import_stand_ins import NoStandIn, write_model, write_rows_for

    config = folder / "config.yaml"
    stand_ins: dict[str, Path] = {}
    # A tokenizer or a critic that is the policy's own shows in the report only once the policy has another.
    while others := {key: name for key, name in models_in(outcome.report) if key not in stand_ins}:
        try:
            stand_ins |= {key: write_model(name, recipe, folder) for key, name in others.items()}
        except NoStandIn as error:
            return f"not run: {error}"
        outcome = import_recipe(recipe, config, [f"{key}={path}" for key, path in stand_ins.items()])
    if outcome.error:  # with its models, the whole plan is checked
        return f"failed to import: {outcome.error}"
    data = write_rows_for(load_config(algorithm_of(config), config), folder)
    words = [Path(sys.executable).with_name("nemo-rl"), "rehearse", algorithm_of(config), "--config", config, *data]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        words, env=offline, stdin=subprocess.DEVNULL, stdout=sys.stderr, stderr=subprocess.PIPE, text=True
    )
    print(done.stderr, file=sys.stderr)
    return f"failed: {' '.join(done.stderr.rpartition('error: ')[2].split()):.300}" if done.returncode else "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument(
        "--rehearse",
        nargs="*",
        type=int,
        choices=range(1, REHEARSED + 1),
        metavar="N",
        help=f"instead of counting, rehearse {REHEARSED} recipes at even intervals, or only those with these numbers",
    )
    args = parser.parse_args()
    name = next((name for name, library in LIBRARIES.items() if (args.checkout / library.marker).exists()), None)
    if name is None:
        parser.error(f"{args.checkout} is a checkout of none of {', '.join(LIBRARIES)}")

    with chdir(args.checkout), TemporaryDirectory() as scratch:
        output = Path(scratch, "config.yaml")
        recipes = find_recipes(LIBRARIES[name])
        if args.rehearse is None:
            print_counts({recipe: import_recipe(recipe, output) for recipe in recipes})
            return
        print(f"| | {name} | Rehearsal |\n|--:|---|---|")
        for number in args.rehearse or range(1, REHEARSED + 1):
            recipe, outcome = choose_recipe(recipes, number, output)
            with TemporaryDirectory(dir=scratch) as folder:
                print(f"| {number} | `{recipe}` | {rehearse(recipe, outcome, Path(folder))} |", flush=True)


if __name__ == "__main__":
    main()
