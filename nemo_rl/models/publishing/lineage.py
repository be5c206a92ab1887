"""Where a checkpoint's model came from: its pretrained base, and each run that has trained it since."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nemo_rl.checkpoint.store import read_manifest
from nemo_rl.config.schema import flatten
from nemo_rl.errors import UserError
from nemo_rl.models.names import Part, parts_of
from nemo_rl.models.origin import locate
from nemo_rl.models.recipe import Recipe
from nemo_rl.tracking.run_folder import RunFolder

_METHODS = {"rm": "reward modelling", "distill": "on-policy distillation", "simpo": "SimPO"}


@dataclass(frozen=True)
class Stage:
    """One run, up to one of its checkpoints.

    Attributes:
        checkpoint: The checkpoint's folder.
        step: Its step.
        state: The run's state in its manifest.
        options: The run's saved config, by dotted keys.
        recipe: How the run made its model from the one before.
        original: Where the checkpoint was, if this is a later run's copy of it.
    """

    checkpoint: Path
    step: int
    state: dict[str, Any]
    options: dict[str, Any]
    recipe: Recipe
    original: Path | None = None

    @classmethod
    def at(cls, checkpoint: Path, original: Path | None = None) -> "Stage":
        manifest = read_manifest(checkpoint)
        options = flatten(yaml.safe_load((checkpoint / "config.yaml").read_bytes()))
        recipe = Recipe.load(checkpoint / "policy")
        return cls(checkpoint, manifest["step"], manifest["state"], options, recipe, original)

    @property
    def algorithm(self) -> str:
        return self.state["description"]["the algorithm"]

    @property
    def method(self) -> str:
        """The algorithm's usual name, such as "GRPO" or "SimPO"."""
        name = self.algorithm
        loss = self.options.get(f"{name}.preference_loss")
        if loss in ("ipo", "simpo", "cpo", "orpo"):
            name = loss
        if name == "sft" and self.has_a_teacher:
            return "distillation on fixed data"
        return _METHODS.get(name, name.upper())

    @property
    def has_a_teacher(self) -> bool:
        return any(self.options.get(f"{self.algorithm}.teacher.{key}") for key in ("model_name", "hint"))

    def history(self) -> list[dict[str, Any]]:
        """Return the run's metrics up to this step. There are none if they may be of steps that were done again."""
        folder = self._run_folder()
        if folder is None or self.checkpoint.resolve().parent.name.startswith("replaced_"):
            return []
        if self.original and any(resume.reason == "rewind" and resume.step < self.step for resume in folder.resumes()):
            return []
        return [row for row in folder.history() if row["step"] <= self.step]

    def _run_folder(self) -> RunFolder | None:
        places = [(self.original or self.checkpoint).resolve().parent.parent]
        if log_dir := self.options.get("logger.log_dir"):
            places.append(Path(log_dir).expanduser())
        places += sorted(Path("results").glob("*"))  # where a run is by default, if its checkpoints are elsewhere
        for folder in map(RunFolder, places):
            with suppress(UserError):  # it is a newer release's
                if folder.owner().get("run_id") == self.state["run_id"]:
                    return folder
        return None


@dataclass(frozen=True)
class Lineage:
    """A model's history.

    Attributes:
        base: The model that the first stage began with. It is last, after any peft adapters that were on it.
        stages: The runs, oldest first.
    """

    base: list[Part]
    stages: list[Stage]


def lineage_of(checkpoint: Path) -> Lineage:
    """Follow a checkpoint back through the earlier runs' checkpoints that it began with, as far as they are kept."""
    stages = [Stage.at(checkpoint)]
    while earlier := _earlier_stage(stages[0]):
        if any(earlier.checkpoint.samefile(stage.checkpoint) for stage in stages):  # it took its own base's place
            break
        stages.insert(0, earlier)
    return Lineage(parts_of(stages[0].recipe.name), stages)


def _earlier_stage(stage: Stage) -> Stage | None:
    part = parts_of(stage.recipe.name)[0]
    if part.is_on_hub:
        return None
    with suppress(UserError, OSError, json.JSONDecodeError):  # a run that trained all weights can do without its base
        if checkpoint := locate(stage.recipe.name).checkpoint:
            return Stage.at(checkpoint, original=Path(part.name) if part.copy else None)
    return None
