"""What surrounds any training loop: its folders, its log, and saving and resuming."""

import logging
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nemo_rl.checkpoint.changes import describe, refuse_changes
from nemo_rl.checkpoint.store import Checkpoint, CheckpointStore, find_checkpoint, step_of
from nemo_rl.config.run import RunConfig
from nemo_rl.errors import UserError
from nemo_rl.metrics import Metrics
from nemo_rl.models.export import export
from nemo_rl.tracking.console import Console
from nemo_rl.tracking.run_folder import RunFolder

log = logging.getLogger("nemo_rl")


@dataclass(frozen=True)
class RunResult:
    """Where a finished run's files are, and the rows of its `metrics.jsonl`."""

    log_dir: Path
    checkpoint: Path
    model: Path | None  # with `checkpoint.export_final`
    metrics: list[dict[str, Any]]


class Run:
    def __init__(self, config: RunConfig, console: Console, contents: dict[str, str], total_steps: int) -> None:
        self.config = config
        self.console = console
        self.total_steps = total_steps
        self.folder = RunFolder(config.log_dir)
        self._store = CheckpointStore(config.save_dir, config.checkpoint.keep_last)
        self._description = describe(config, contents)
        self.folder.run_id()  # refuses a newer format now
        self.resumed = self._latest = self._checkpoint_to_resume()
        self._id = self.resumed.state["run_id"] if self.resumed else uuid.uuid4().hex
        self._saved_at = time.monotonic()

    @classmethod
    @contextmanager
    def open(cls, config: RunConfig, console: Console, contents: dict[str, str], total_steps: int) -> Iterator["Run"]:
        """Take the run's folders for as long as it lasts. `contents` holds hashes of its data and reward."""
        with ExitStack() as locks:
            folders = {config.save_dir.resolve(): "checkpoint.save_dir", config.log_dir.resolve(): "logger.log_dir"}
            for folder, key in folders.items():
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    locks.enter_context(FileLock(folder / ".lock", blocking=False))
                except Timeout as error:
                    raise UserError(f"{key}: another run is using {folder}") from error
                except OSError as error:
                    raise UserError(f"{key}: cannot write to {folder}: {error.strerror}") from error
            yield cls(config, console, contents, total_steps)

    @property
    def steps(self) -> range:
        """Those still to do."""
        return range(self.resumed.step + 1 if self.resumed else 1, self.total_steps + 1)

    def begin(self) -> None:
        """Call once nothing can refuse the run any more: it moves an earlier run's files out of the way."""
        done = self.steps.start - 1
        continues = self.resumed is not None and self.resumed.folder.resolve().parent == self.config.save_dir.resolve()
        later = [folder for folder in self._store.steps() if not continues or step_of(folder) > done]
        records = self.folder.records()
        _set_aside(later, self.config.save_dir)
        if not continues or self.folder.run_id() != self._id:
            _set_aside(records, self.folder.path)
        elif later and self.config.checkpoint.resume != "auto":  # going back on purpose, from a history that was whole
            _set_aside(records, self.folder.path, copy=True)
        if self.folder.model.exists():  # it is of a step that is about to be passed
            _set_aside([self.folder.model], self.folder.path)
        self.folder.begin(self._id, self.config.to_yaml(), done)
        if self.resumed:
            self.console.say(f"Resuming from {self.resumed.folder}")
        self.console.begin(done, self.total_steps)

    def is_due(self, step: int, period: int | None) -> bool:
        return step == self.total_steps or (period is not None and step % period == 0)

    def log(self, step: int, metrics: Metrics) -> None:
        self.folder.log(step, metrics)
        self.console.step(step, self.total_steps, metrics)

    def save_if_due(self, step: int, state: dict[str, Any], write: Callable[[Path], None]) -> None:
        options = self.config.checkpoint
        overdue = options.save_minutes and time.monotonic() - self._saved_at >= 60 * options.save_minutes
        if overdue or self.is_due(step, options.save_freq):
            with self._store.write(step, state | {"run_id": self._id, "description": self._description}) as folder:
                write(folder)
                (folder / "config.yaml").write_text(self.config.to_yaml(), encoding="utf-8")
            self._latest, self._saved_at = self._store.newest(), time.monotonic()

    def finish(self) -> RunResult:
        assert self._latest, "the last step is always saved"
        model = self.folder.model if self.config.checkpoint.export_final else None
        if model and not model.exists():
            export(self._latest.folder, model)
        return RunResult(self.folder.path, self._latest.folder, model, self.folder.history())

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
        if found and not options.allow_changes:
            refuse_changes(found.state["description"], self._description, str(found.folder))
        return found


def _set_aside(paths: list[Path], parent: Path, *, copy: bool = False) -> None:
    if not paths:
        return
    attic = Path(tempfile.mkdtemp(prefix=time.strftime("replaced_%Y%m%d_%H%M%S_"), dir=parent))
    for path in paths:
        if not copy:
            path.rename(attic / path.name)
        elif path.is_dir():
            shutil.copytree(path, attic / path.name)
        else:
            shutil.copy(path, attic)
    log.warning("Earlier files (%s) are now in %s.", ", ".join(path.name for path in paths), attic)
