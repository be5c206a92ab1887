"""What a run shows in the terminal or notebook and writes to its log: a line a step, notices and warnings."""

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

from nemo_rl.config.logger import LoggerConfig, is_debugging
from nemo_rl.config.masking import mask, masked_errors
from nemo_rl.errors import RunError, UserError
from nemo_rl.tracking.progress import NotebookProgressBar, ProgressBar, in_a_notebook
from nemo_rl.tracking.text import printable

_STDERR = 2
_LABELS = {
    logging.DEBUG: ("debug: ", "dim"),
    logging.WARNING: ("notice: ", "yellow"),
    logging.ERROR: ("WARNING: ", "bold red"),
}
# The metrics that a step's line shows if the step has them, each with its format.
_STEP_METRICS = {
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
    """Shows a run's messages and its progress bar, and copies the messages to the log file.

    While it is open, it also handles the records of the `nemo_rl` logger. Secrets are masked in all that it writes.
    """

    def __init__(self, options: LoggerConfig) -> None:
        super().__init__("DEBUG" if is_debugging() else options.level)
        self.setFormatter(logging.Formatter(options.format))
        self._options = options
        self._pending_lines: list[str] = []  # kept until the log file is known
        self._file: Path | None = None
        self._console = rich.console.Console(
            file=cast(TextIO, _Terminal()),
            force_jupyter=False,  # or rich would make each line a block of HTML
            markup=False,
            emoji=False,
            highlight=False,
            soft_wrap=True,
            quiet=not options.console,
        )
        wants_a_bar = options.console and self.level <= logging.INFO
        self._bar: ProgressBar
        if wants_a_bar and in_a_notebook():
            self._bar = NotebookProgressBar(self._console)
        else:
            self._bar = ProgressBar(self._console, hidden=not (wants_a_bar and self._console.is_terminal))

    @contextmanager
    def open(self) -> Iterator["Console"]:
        """Handle the library's log records during the block, and log the error that ends it, if any."""
        logger = logging.getLogger("nemo_rl")
        previous_level = logger.level
        logger.addHandler(self)
        logger.addFilter(_mask_message)  # on the logger, so that a program's own handlers get the masked text too
        if self.level == logging.DEBUG:
            logger.setLevel(logging.DEBUG)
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
            logger.setLevel(previous_level)

    def write_to(self, folder: Path) -> None:
        """Start the log file in the run's folder. The messages shown so far are written to it too."""
        if not self._options.file:
            return
        path = folder / Path(self._options.log_file).expanduser()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()
        except OSError as error:
            raise UserError(f"logger.log_file: cannot write {path}: {error.strerror}") from error
        self._file = path.absolute()

    def emit(self, record: logging.LogRecord) -> None:
        label, style = _LABELS.get(record.levelno, ("", None))
        text = printable(label + mask(record.getMessage()))
        encoding = self._console.encoding
        # A character that the locale lacks must not end a run.
        self._console.print(text.encode(encoding, "backslashreplace").decode(encoding), style=style)
        self._write(record)

    def say(self, text: str) -> None:
        """Show a line of progress.

        It does not go through the logger, because a program's own handlers would then show it a second time.
        """
        if self.level <= logging.INFO:
            self.handle(_record(logging.INFO, text))

    def track(self, description: str, steps: range) -> Iterator[int]:
        """Yield the steps while the progress bar counts them."""
        self._bar.reset(description, completed=0, total=len(steps))
        for completed, step in enumerate(steps, 1):
            yield step
            self._bar.update(completed)

    def begin(self, step: int, total: int) -> None:
        """Set the progress bar to the start of training, with `step` steps done already."""
        self._bar.reset("Training", completed=step, total=total)

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        """Show a finished step's main metrics on one line, and move the progress bar."""
        parts = [f"step {step:>{len(str(total))}}/{total}"]
        for name, template in _STEP_METRICS.items():
            if name not in metrics:
                continue
            if name == "val/reward" and metrics[name] == metrics.get("val/accuracy"):
                continue  # it would show the same number twice
            parts.append(template.format(metrics[name]))
        self.say(" | ".join(parts))
        self._bar.update(step)

    def _write(self, record: logging.LogRecord) -> None:
        if self._options.file:
            self._pending_lines.append(printable(mask(self.format(record))) + "\n")
        if self._file:
            lines = self._pending_lines
            self._pending_lines = []
            # A full disk is reported by the files that matter.
            with suppress(OSError), self._file.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(lines)


def _mask_message(record: logging.LogRecord) -> bool:
    """Mask the secrets in a record. As a logging filter, it lets every record through."""
    message = record.getMessage()
    masked = mask(message)
    if masked != message:
        record.msg = masked
        record.args = None
    return True


def _record(level: int, text: str) -> logging.LogRecord:
    return logging.LogRecord("nemo_rl", level, __file__, 0, text, None, None)
