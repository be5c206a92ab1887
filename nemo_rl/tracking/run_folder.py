"""The files that a run leaves in `logger.log_dir`."""

import json
import logging
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import Any, Literal, NamedTuple

import yaml
from filelock import FileLock, Timeout

from nemo_rl.config.logger import TRACKERS
from nemo_rl.config.masking import mask_record
from nemo_rl.errors import RunError, UserError
from nemo_rl.tracking.health import Diagnosis

log = logging.getLogger("nemo_rl")

FORMAT_VERSION = 2  # in 1, an evaluation's rows had the rendered prompt as `prompt`, and no columns of their own
KINDS = ("rollouts", "validation")
_BUFFER_BYTES = 1 << 20

_thumbnails_lock = Lock()  # validation may meet the same image as the rollouts that are written in the background


class Resume(NamedTuple):
    """A place at which a run went on from a checkpoint.

    Attributes:
        step: The checkpoint's step.
        reason: "resume" by the user's command, "rewind" to a checkpoint that was not the newest, a restart after a
            "fault", or a "load" of another run's checkpoint.
        changes: How each option or input differs from the checkpoint's, as text without secrets.
    """

    step: int
    reason: Literal["resume", "rewind", "fault", "load"]
    changes: dict[str, str]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.metrics = path / "metrics.jsonl"
        self.report = path / "report.html"
        self.profile = path / "profile"
        self.media = path / "media"
        self.scores = path / "scores.jsonl"
        self.lm_eval = path / "lm_eval.jsonl"
        self._config = path / "config.yaml"
        self._diagnoses = path / "diagnoses.jsonl"
        self._resumes = path / "resumes.jsonl"
        self._marker = path / "run.json"

    def owner(self) -> dict[str, Any]:
        """The `run_id` and `algorithm` of the run whose records these are."""
        try:
            marker = json.loads(self._marker.read_bytes())
        except (OSError, ValueError):
            return {}
        if not (isinstance(marker, dict) and isinstance(marker.get("format_version"), int)):
            return {}  # another program's file of that name
        if marker.get("format_version", 0) > FORMAT_VERSION:
            raise UserError(f"logger.log_dir: {self.path} was written by a newer release")
        return marker

    def has_begun(self) -> bool:
        """Whether a run has written its first records here."""
        return self.metrics.is_file() and bool(self.owner())

    def stamps(self) -> list[tuple[int, int, int] | None]:
        """Return a value that is quick to get, and differs once a run has changed the records that a report shows."""
        paths = [self._marker, self._config, self.metrics, self._diagnoses, self._resumes]
        return [_stamp(path) for path in [*paths, *(self.path / kind for kind in KINDS)]]

    def require_free_or_ours(self) -> None:
        """Raise UserError if a run here would overwrite or move files that no run has written."""
        if "run_id" in self.owner():
            return
        steps = [*self.path.glob("checkpoints/step_*"), *self.path.glob("exports/step_*")]
        if not self._marker.exists() and any((step / "checkpoint.json").exists() for step in steps):
            return
        if in_the_way := [path for path in (self._marker, *self.records(), *steps) if path.exists()]:
            names = ", ".join(str(path.relative_to(self.path)) for path in in_the_way[:5])
            raise UserError(
                f"logger.log_dir: {self.path} is no run's folder, and a run would replace what it holds as {names}. "
                "Give the run a folder of its own."
            )

    def config(self) -> dict[str, Any]:
        return yaml.safe_load(self._config.read_bytes())

    def records(self) -> list[Path]:
        """What an earlier run has written here."""
        paths = [self._config, self.metrics, *(self.path / kind for kind in KINDS), self.media, self.model]
        paths += [self._diagnoses, self._resumes, self.report, self.profile, self.scores, self.lm_eval]
        return [path for path in paths if path.exists()]

    def trackers(self) -> list[Path]:
        """Their folders. Without its own, a tracker starts another run and gets every step."""
        return [self.path / name for name in TRACKERS if (self.path / name / ".lock").exists()]

    def begin(
        self, run_id: str, algorithm: str, config: str, step: int, validation: str = "", total_steps: int | None = None
    ) -> None:
        """Make ready to go on after `step`. What was logged past it is about to be done again.

        `validation` is a hash of the rows and options that the figures under `val/` will come from, if any will.
        """
        if self.owner().get("run_id") == run_id:
            self._set_aside_other_validation(validation)
            validation = validation or self.owner().get("validation", "")
        marker = {"format_version": FORMAT_VERSION, "run_id": run_id, "algorithm": algorithm, "validation": validation}
        replace_text(self._marker, _line(marker | {"total_steps": total_steps}))
        replace_text(self._config, config)
        replace_text(self.metrics, "".join(_line(row) for row in self.history() if row["step"] <= step))
        if self._diagnoses.exists():
            self._write_diagnoses(diagnosis for diagnosis in self.diagnoses() if diagnosis.step <= step)
        if self._resumes.exists():
            self._write_resumes(resume for resume in self.resumes() if resume.step < step)
        for kind in KINDS:
            for later in (own for own in self.steps_of(kind) if own > step):
                self.rows_at(kind, later).unlink()
            for unfinished in (self.path / kind).glob(".step_*.jsonl.partial"):  # left by a run that was killed
                unfinished.unlink()

    def has_validated(self, run_id: str, step: int, validation: str) -> bool:
        """Whether this run's records have that step's figures for these rows and options."""
        owner = self.owner()
        is_the_same = owner.get("run_id") == run_id and owner.get("validation") == validation
        return is_the_same and any(row["step"] == step and "val/count" in row for row in self.history())

    def _set_aside_other_validation(self, validation: str) -> None:
        """Take figures that come from other rows or options out of the records, where they would seem comparable."""
        history = self.history()
        if not validation or self.owner().get("validation") in (None, "", validation):
            return
        if any("val/count" in row for row in history):
            set_aside([self.metrics, *self.path.glob("validation")], self.path, copy=True)
            shutil.rmtree(self.path / "validation", ignore_errors=True)
            replace_text(self.metrics, "".join(_line(_without_validation(row)) for row in history if row["step"]))

    def take_back(self, step: int) -> dict[str, float]:
        """Remove a step's line of metrics, and return it without its validation."""
        history = self.history()
        replace_text(self.metrics, "".join(_line(row) for row in history if row["step"] != step))
        row = _without_validation(next((row for row in history if row["step"] == step), {}))
        return {key: math.nan if value is None else value for key, value in row.items() if key != "step"}

    def history(self) -> list[dict[str, Any]]:
        return list(_read(self.metrics))

    def diagnoses(self) -> list[Diagnosis]:
        """Return what the run has found out about the gap between its sampler and its trainer, oldest first."""
        return [Diagnosis(**row) for row in _read(self._diagnoses)]

    def add_diagnosis(self, diagnosis: Diagnosis) -> None:
        self._write_diagnoses([*self.diagnoses(), diagnosis])

    def _write_diagnoses(self, diagnoses: Iterable[Diagnosis]) -> None:
        replace_text(self._diagnoses, "".join(_line(diagnosis._asdict()) for diagnosis in diagnoses))

    def resumes(self) -> list[Resume]:
        """Return where the steps in this folder went on from a checkpoint. Format 1 did not record that."""
        return [Resume(**row) for row in _read(self._resumes)]

    def add_resume(self, resume: Resume) -> None:
        self._write_resumes([*self.resumes(), resume])

    def _write_resumes(self, resumes: Iterable[Resume]) -> None:
        replace_text(self._resumes, "".join(_line(resume._asdict()) for resume in resumes))

    def steps_of(self, kind: str) -> list[int]:
        names = (re.fullmatch(r"step_(0|[1-9][0-9]*)", path.stem) for path in (self.path / kind).glob("step_*.jsonl"))
        return sorted(int(name[1]) for name in names if name)

    def read_rows(self, kind: str, step: int) -> Iterator[dict[str, Any]]:
        """Yield a step's rows, each with the `prompt` that the model saw and the `answer` that the reward got."""
        for row in _read(self.rows_at(kind, step)):
            if "rendered_prompt" in row:  # in an evaluation, those two names belong to the data's own columns
                row |= {"prompt": row["rendered_prompt"], "answer": row.get("parsed_answer", row["answer"])}
            yield row

    def read_scores(self) -> Iterator[dict[str, Any]]:
        return _read(self.scores)

    def log(self, step: int, metrics: Mapping[str, float]) -> dict[str, Any]:
        """Return the row as it is written."""
        finite = {key: value if math.isfinite(value) else None for key, value in metrics.items()}  # JSON has no NaN
        with _writing(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(_line({"step": step} | finite))
            file.flush()
            os.fsync(file.fileno())  # before a checkpoint can say that this step is done
        return {"step": step} | finite

    def write_rows(self, kind: str, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        """Write a step's rows, one at a time. The file gets its name only when it is whole."""
        self.announce_rows(kind, step)
        write_lines(self.rows_at(kind, step), (mask_record(self._with_files(row)) for row in rows))

    def announce_rows(self, kind: str, step: int) -> None:
        """Make `rows_are_coming` true, in any process, until `write_rows` has ended."""
        path = self.rows_at(kind, step)
        with _writing(path):
            path.parent.mkdir(exist_ok=True)
            _partial(path).touch()

    def rows_are_coming(self, kind: str, step: int) -> bool:
        """Whether a step's rows are still being written."""
        return _partial(self.rows_at(kind, step)).exists()

    def _with_files(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """A row names the thumbnails of its `media`, each of which is written once."""
        files = {self.media / f"{media.digest}.jpg": media for media in row.get("media", ())}
        with _thumbnails_lock:
            for path in (path for path in files if not path.exists()):
                self.media.mkdir(exist_ok=True)
                path.with_suffix(".partial").write_bytes(files[path].thumbnail)
                path.with_suffix(".partial").replace(path)
        return {**row, "media": [path.name for path in files]} if files else row

    def rows_at(self, kind: str, step: int) -> Path:
        return self.path / kind / f"step_{step}.jsonl"


@contextmanager
def exclusive(folder: Path, key: str) -> Iterator[None]:
    """Make a folder, and keep other runs out of it."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".lock", blocking=False))
        except Timeout as error:
            raise UserError(f"{key}: another run is using {folder}") from error
        except OSError as error:
            raise UserError(f"{key}: cannot write to {folder}: {error.strerror}") from error
        yield


def set_aside(paths: list[Path], parent: Path, *, copy: bool = False) -> None:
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


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write each row as a line of JSON. The file gets its name only when it is whole."""
    partial = _partial(path)
    with _writing(path):
        try:
            with partial.open("w", encoding="utf-8", buffering=_BUFFER_BYTES) as file:
                file.writelines(map(_line, rows))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    """Write so that a kill leaves the old text or the new."""
    partial = _partial(path)
    with _writing(path):
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(path)


def _partial(path: Path) -> Path:
    """Return the name that a file has until it is whole."""
    return path.with_name(f".{path.name}.partial")


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _without_validation(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if not key.startswith(("val/", "time/validation"))}


def _read(path: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.endswith(b"\n") and line.strip():  # a kill can cut the last one short
                    yield json.loads(line)
            except ValueError as error:
                raise UserError(f"{path}, line {number}: this is not JSON: {error}") from error


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, default=str) + "\n"
