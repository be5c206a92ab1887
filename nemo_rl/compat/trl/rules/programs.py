"""Which trainer and release a recipe is for, and how it is launched."""

import re
from collections import Counter
from pathlib import Path

from nemo_rl.compat.recipe import Unsupported, View
from nemo_rl.compat.rules import Values, require_program
from nemo_rl.compat.source_defaults import dataclass_defaults
from nemo_rl.compat.table import KeyTable
from nemo_rl.compat.trl import launcher

_ALGORITHMS = {"orpo": "dpo", "cpo": "dpo", "reward": "rm", "rloo": "grpo", "distillation": "distill"}
_CLASSES = {"reward": "RewardConfig", "distillation": "DistillationConfig"}
AGGREGATIONS = {
    "grpo": "sequence_mean",
    "sapo": "sequence_mean",
    "dapo": "token_mean",
    "cispo": "token_mean",
    "bnpo": "token_mean",
    "dr_grpo": "constant",
    "luspo": "sequence_sum",
}
# The values of loss_type that show the trainer.
_TRAINERS_OF_LOSSES = {
    **dict.fromkeys(AGGREGATIONS, ("grpo",)),
    **dict.fromkeys(("sigmoid", "ipo", "hinge"), ("dpo", "cpo")),
    **{"nll": ("sft",), "dft": ("sft",), "kto": ("kto",), "simpo": ("cpo",)},
}


def possible_trainers(path: Path, values: Values, table: KeyTable) -> list[str]:
    """Return the trainers that a recipe may be for: by its command, or its keys, and among those by its file's name."""
    if launched := _trainers_named(Path(values.get("entry_point", "").replace(" ", "/")).name, table):
        return launched
    votes = Counter(dict.fromkeys(table.trainers, 0))
    for key in values:
        row = table.row(table.spelled(key))
        if not row:
            continue
        for condition in row.when:
            if isinstance(condition, dict):
                votes.update(condition.get("trainer", ()))
    votes.update(_TRAINERS_OF_LOSSES.get(str(values.get("loss_type")), ()))
    possible = [trainer for trainer, count in votes.items() if count == max(votes.values())]
    names = {path.absolute().parent.name, re.sub(r"^config[-_]|[-_]config$", "", path.stem)}
    return [trainer for trainer in possible if trainer in names] or possible


def _trainers_named(program: str, table: KeyTable) -> list[str]:
    return [trainer for trainer in table.trainers if trainer in re.split(r"[\W_]", program)]


def own_defaults(package: Path, table_name: str, trainer: str) -> Values:
    """Return the defaults of the trainer's config class and of the model's, from TRL's source."""
    files = [package / "trainer" / f"{name}_config.py" for name in ("base", "model", trainer)]
    files.append(package / "experimental" / trainer / f"{trainer}_config.py")
    if (files[2]).is_file() and (package / "scripts" / f"{trainer}.py").is_file():  # it is no longer experimental
        files.pop()
    name = _CLASSES.get(trainer, f"{trainer.upper()}Config")
    return dataclass_defaults(files, "ModelConfig") | dataclass_defaults(files, name)


def algorithm(view: View) -> str:
    if view["trainer"] == "gkd":  # lmbda is the share of batches that the student samples
        return "distill" if view["lmbda"] else "sft"
    return str(_ALGORITHMS.get(view["trainer"], view["trainer"]))


def samples(view: View) -> bool:
    """Return whether the run samples its responses."""
    return view.algorithm in ("grpo", "distill")


def engine(view: View) -> str:
    return "vllm"


def is_at_most(release: str, view: View) -> bool:
    """Return whether the recipe is for this release of the table's, or an older one."""
    releases = list(view.recipe.table.releases)
    return view.recipe.release in releases[: releases.index(release) + 1]


def entry_point(program: str, view: View) -> Values:
    require_program(program, r"^trl \w+$|(^|\W)(trl|examples)\Wscripts\W[a-z]+(\.py)?$")
    return {}


def devices(is_on_cpu: bool, view: View) -> Values:
    count = launcher.processes(view)
    if count is None:
        return {"cluster.gpus_per_node": 0} if is_on_cpu else {}
    machines = launcher.machines(view)
    values: Values = {"cluster.num_nodes": machines} if machines > 1 else {}
    if is_on_cpu:
        return values | {"cluster.gpus_per_node": 0, "cluster.workers_per_node": count // machines}
    return values | {"cluster.gpus_per_node": count // machines}


def deepspeed(file: str, view: View) -> Values:
    for key, value in launcher.read_settings(file, view).items():
        if key == "scheduler.type" or (key == "optimizer.type" and value.lower() != "adamw"):
            raise Unsupported(f"{file} sets {key}, which takes the place of the trainer's")
    return {}
