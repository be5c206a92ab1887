"""What surrounds any training loop: its folders, its log, validation, and saving and resuming."""

import logging
import shlex
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from nemo_rl.algorithms.schedule import total_steps
from nemo_rl.checkpoint.changes import describe, refuse_changes
from nemo_rl.checkpoint.store import Checkpoint, CheckpointStore, find_checkpoint, step_of
from nemo_rl.config.run import RunConfig
from nemo_rl.errors import UserError
from nemo_rl.metrics import Metrics, timed
from nemo_rl.models.export import export
from nemo_rl.tracking.console import Console
from nemo_rl.tracking.run_folder import RunFolder, exclusive, set_aside

log = logging.getLogger("nemo_rl")


@dataclass(frozen=True)
class RunResult:
    """Where a finished run's files are, and the rows of its `metrics.jsonl`."""

    log_dir: Path
    checkpoint: Path
    model: Path | None  # with `checkpoint.export_final`
    metrics: list[dict[str, Any]]


class Loop(Protocol):
    def step(self, step: int) -> Metrics: ...

    def validate(self, step: int) -> Metrics: ...

    def state_dict(self) -> dict[str, Any]:
        """What is small enough for the checkpoint's manifest."""

    def save(self, folder: Path) -> None: ...

    def load(self, checkpoint: Checkpoint) -> None: ...


class Run:
    def __init__(self, config: RunConfig, console: Console, contents: dict[str, str]) -> None:
        self.config = config
        self.console = console
        self.total_steps = 0
        self.folder = RunFolder(config.log_dir)
        self._store = CheckpointStore(config.save_dir, config.checkpoint.keep_last)
        self._description = describe(config, contents)
        self.folder.owner()  # refuses a newer format now
        self.resumed = self._latest = self._checkpoint_to_resume()
        self._id = self.resumed.state["run_id"] if self.resumed else uuid.uuid4().hex
        self._saved_at = time.monotonic()

    @classmethod
    @contextmanager
    def open(cls, config: RunConfig, console: Console, contents: dict[str, str]) -> Iterator["Run"]:
        """Take the run's folders for as long as it lasts. `contents` holds hashes of its data and reward."""
        with ExitStack() as locks:
            folders = {config.save_dir.resolve(): "checkpoint.save_dir", config.log_dir.resolve(): "logger.log_dir"}
            for folder, key in folders.items():
                locks.enter_context(exclusive(folder, key))
            yield cls(config, console, contents)

    def schedule(self, steps_per_epoch: int) -> bool:
        """Settle the run's length, and return whether any of it is left to do."""
        options = self.config.training
        self.total_steps = total_steps(options, steps_per_epoch)
        if options.warmup_steps > self.total_steps:
            key = f"{self.config.algorithm}.warmup_steps"
            log.warning("%s is %d, and the run ends after %d.", key, options.warmup_steps, self.total_steps)
        if not self.steps:
            self.console.say(
                "This run has finished. Raise its steps to go on, or set checkpoint.resume=never to redo it."
            )
        return bool(self.steps)

    @property
    def steps(self) -> range:
        """Those still to do."""
        return range(self.resumed.step + 1 if self.resumed else 1, self.total_steps + 1)

    def train(self, loop: Loop) -> None:
        options, validates = self.config.training, self.config.data.validates
        if self.resumed:
            loop.load(self.resumed)
        self._begin()
        if validates and options.val_at_start and not self.resumed:
            self._log(0, self._validate(loop, 0))
        for step in self.steps:
            metrics = Metrics()
            with timed(metrics, "step"):
                metrics |= loop.step(step)
            if validates and self._is_due(step, options.val_period):
                metrics |= self._validate(loop, step)
            self._log(step, metrics)
            self._save_if_due(loop, step)

    def finish(self) -> RunResult:
        assert self._latest, "the last step is always saved"
        model = self.folder.model if self.config.checkpoint.export_final else None
        if model and not model.exists():
            export(self._latest.folder, model)
        return RunResult(self.folder.path, self._latest.folder, model, self.folder.history())

    def _begin(self) -> None:
        """Once nothing can refuse the run any more, move an earlier run's files out of the way."""
        done = self.steps.start - 1
        continues = self.resumed is not None and self.resumed.folder.resolve().parent == self.config.save_dir.resolve()
        later = [folder for folder in self._store.steps() if not continues or step_of(folder) > done]
        records = self.folder.records()
        set_aside(later, self.config.save_dir)
        if not continues or self.folder.owner().get("run_id") != self._id:
            set_aside(records, self.folder.path)
        elif later and self.config.checkpoint.resume != "auto":  # going back on purpose, from a history that was whole
            set_aside(records, self.folder.path, copy=True)
        if self.folder.model.exists():  # it is of a step that is about to be passed
            set_aside([self.folder.model], self.folder.path)
        self.folder.begin(self._id, self.config.algorithm, self.config.to_yaml(), done)
        if self.resumed:
            self.console.say(f"Resuming from {self.resumed.folder}")
        self.console.begin(done, self.total_steps)

    def _is_due(self, step: int, period: int | None) -> bool:
        return step == self.total_steps or (period is not None and step % period == 0)

    def _validate(self, loop: Loop, step: int) -> Metrics:
        metrics = Metrics()
        with timed(metrics, "validation"):
            metrics |= loop.validate(step)
        return metrics

    def _log(self, step: int, metrics: Metrics) -> None:
        self.folder.log(step, metrics)
        self.console.step(step, self.total_steps, metrics)

    def _save_if_due(self, loop: Loop, step: int) -> None:
        options = self.config.checkpoint
        overdue = options.save_minutes and time.monotonic() - self._saved_at >= 60 * options.save_minutes
        if overdue or self._is_due(step, options.save_freq):
            state = loop.state_dict() | {"run_id": self._id, "description": self._description}
            with self._store.write(step, state) as folder:
                loop.save(folder)
                (folder / "config.yaml").write_text(self.config.to_yaml(), encoding="utf-8")
            self._latest, self._saved_at = self._store.newest(), time.monotonic()

    def _checkpoint_to_resume(self) -> Checkpoint | None:
        options = self.config.checkpoint
        if options.resume == "never":
            return None
        try:
            found = (
                self._store.newest() if options.resume == "auto" else find_checkpoint(Path(options.resume).expanduser())
            )
        except UserError as error:
            raise UserError(f"checkpoint.resume: {error}") from error
        if found and (theirs := found.state["description"]["the algorithm"]) != self.config.algorithm:
            raise UserError(
                f"{found.folder} is a checkpoint of {theirs}. To go on from it with {self.config.algorithm}, give it "
                "as policy.model_name, and give this run another name or logger.log_dir."
            )
        if found and not options.allow_changes:
            refuse_changes(found.state["description"], self._description, str(found.folder))
        return found


def summary(result: RunResult, *details: str) -> str:
    """What a run says last."""
    lines = [""]
    if validated := [row for row in result.metrics if "val/count" in row]:
        first, last = validated[0], validated[-1]
        for name in ("loss", "accuracy", "reward"):
            key = f"val/{name}"
            if last.get(key) is not None and (name == "accuracy" or last[key] != last.get("val/accuracy")):
                before = f"{first[key]:.3f} before, " if first["step"] == 0 and first.get(key) is not None else ""
                lines.append(f"Held-out {name}: {before}{last[key]:.3f} after ({last['val/count']} rows)")
    lines += [*details, f"Run folder: {result.log_dir}", f"Model: {result.model or result.checkpoint}"]
    if not result.model:
        lines.append(f"To use it: nemo-rl export {shlex.quote(str(result.checkpoint))} OUT")
    return "\n".join(lines)
