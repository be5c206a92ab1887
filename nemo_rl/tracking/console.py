"""What a run shows in the terminal and writes to its log: a line a step, notices and warnings."""

import errno
import logging
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO, cast

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from nemo_rl.config.logger import LoggerConfig, is_debugging
from nemo_rl.config.masking import mask, masked_errors
from nemo_rl.errors import RunError, UserError
from nemo_rl.tracking.text import printable

_STDERR = 2
_LABELS = {
    logging.DEBUG: ("debug: ", "dim"),
    logging.WARNING: ("notice: ", "yellow"),
    logging.ERROR: ("WARNING: ", "bold red"),
}
# The metrics that a step's line shows, where it has them.
_SHOWN = {
    "train/reward": "reward {:.3f}",
    "train/loss": "loss {:+.4f}",
    "train/accuracy": "accuracy {:.3f}",
    "train/margin": "margin {:+.3f}",
    "train/value_loss": "value loss {:.4f}",
    "train/grad_norm": "grad norm {:.2f}",
    "train/kl": "KL {:.4f}",
    "train/teacher_kl": "KL to the teacher {:.4f}",
    "train/sampling_rounds": "rounds {:.0f}",
    "train/response_length": "length {:.0f}",
    "train/logprob_error": "log-prob gap {:.0e}",
    "time/step": "{:.1f} s",
    "val/loss": "val loss {:.4f}",
    "val/teacher_kl": "val KL to the teacher {:.4f}",
    "val/reward": "val reward {:.3f}",
    "val/accuracy": "val accuracy {:.3f}",
}


class _Terminal:
    """Standard output that may hang up, as when an SSH session ends. The run must still go on to save."""

    def write(self, text: str) -> int:
        with self._surviving_a_hang_up() as stream:
            stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._surviving_a_hang_up() as stream:
            stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def _stream(self) -> TextIO:
        # While its bar shows, rich sends standard output through itself.
        return getattr(sys.stdout, "rich_proxied_file", sys.stdout)

    @contextmanager
    def _surviving_a_hang_up(self) -> Iterator[TextIO]:
        try:
            yield self._stream
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            self._discard_output()

    def _discard_output(self) -> None:
        """Point the dead descriptors at /dev/null, so that no later `print` fails, nor Python's flush as it exits."""
        with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
            descriptor = self._stream.fileno()
            if os.path.sameopenfile(descriptor, _STDERR):
                os.dup2(nowhere.fileno(), _STDERR)
            os.dup2(nowhere.fileno(), descriptor)


class Console(logging.Handler):
    def __init__(self, options: LoggerConfig) -> None:
        super().__init__("DEBUG" if is_debugging() else options.level)
        self.setFormatter(logging.Formatter(options.format))
        self._options, self._unwritten = options, list[str]()
        self._file: Path | None = None
        self._console = rich.console.Console(
            file=cast(TextIO, _Terminal()),
            markup=False,
            emoji=False,
            highlight=False,
            soft_wrap=True,
            quiet=not options.console,
        )
        self._bar = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            speed_estimate_period=24 * 3600,  # the default forgets any step that takes over 30 s
            refresh_per_second=2,
            disable=not self._console.is_terminal or self.level > logging.INFO,
        )
        self._task = self._bar.add_task("Starting", total=None)

    @contextmanager
    def open(self) -> Iterator["Console"]:
        logger = logging.getLogger("nemo_rl")
        level = logger.level
        logger.addHandler(self)
        logger.addFilter(_mask_message)  # on the logger, so that a program's own handlers get the masked text too
        logger.setLevel(logging.DEBUG if self.level == logging.DEBUG else level)
        try:
            with self._bar, masked_errors():
                yield self
        except Exception as error:  # the caller shows it
            is_explained = isinstance(error, UserError | RunError) and self.level > logging.DEBUG
            self._write(_record(logging.ERROR, str(error) if is_explained else traceback.format_exc()))
            raise
        finally:
            logger.removeHandler(self)
            logger.removeFilter(_mask_message)
            logger.setLevel(level)

    def write_to(self, folder: Path) -> None:
        """Once the folder is this run's. What was said before goes there too."""
        if self._options.file:
            path = folder / Path(self._options.log_file).expanduser()
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.open("a").close()
            except OSError as error:
                raise UserError(f"logger.log_file: cannot write {path}: {error.strerror}") from error
            self._file = path.absolute()

    def emit(self, record: logging.LogRecord) -> None:
        label, style = _LABELS.get(record.levelno, ("", None))
        text, encoding = printable(label + mask(record.getMessage())), self._console.encoding
        # A character that the locale lacks must not end a run.
        self._console.print(text.encode(encoding, "backslashreplace").decode(encoding), style=style)
        self._write(record)

    def say(self, text: str) -> None:
        """Not through the logger, or a program's own handlers would show it again."""
        if self.level <= logging.INFO:
            self.handle(_record(logging.INFO, text))

    def track(self, description: str, steps: range) -> Iterator[int]:
        self._bar.reset(self._task, description=description, total=len(steps))
        for step in steps:
            yield step
            self._bar.advance(self._task)

    def begin(self, step: int, total: int) -> None:
        self._bar.reset(self._task, description="Training", completed=step, total=total)

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        repeated = "val/reward" if metrics.get("val/reward") == metrics.get("val/accuracy") else None
        shown = [form.format(metrics[key]) for key, form in _SHOWN.items() if key in metrics and key != repeated]
        self.say(" | ".join([f"step {step:>{len(str(total))}}/{total}", *shown]))
        self._bar.update(self._task, completed=step)

    def _write(self, record: logging.LogRecord) -> None:
        if self._options.file:
            self._unwritten.append(printable(mask(self.format(record))) + "\n")
        if self._file:
            lines, self._unwritten = self._unwritten, []
            # A full disk is reported by the files that matter.
            with suppress(OSError), self._file.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(lines)


def _mask_message(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (masked := mask(message)) != message:
        record.msg, record.args = masked, None
    return True


def _record(level: int, text: str) -> logging.LogRecord:
    return logging.LogRecord("nemo_rl", level, __file__, 0, text, None, None)
