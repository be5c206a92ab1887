"""What a run shows in the terminal: a progress bar, a line a step, and notices."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from nemo_rl.tracking.text import printable

# The metrics that a step's line shows, where it has them.
_SHOWN = {
    "train/reward": "reward {:.3f}",
    "train/loss": "loss {:+.4f}",
    "train/accuracy": "accuracy {:.3f}",
    "train/margin": "margin {:+.3f}",
    "train/value_loss": "value loss {:.4f}",
    "train/grad_norm": "grad norm {:.2f}",
    "train/kl": "KL {:.4f}",
    "train/response_length": "length {:.0f}",
    "train/logprob_error": "log-prob gap {:.0e}",
    "time/step": "{:.1f} s",
    "val/loss": "val loss {:.4f}",
    "val/reward": "val reward {:.3f}",
    "val/accuracy": "val accuracy {:.3f}",
}


class Console(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._console = rich.console.Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            speed_estimate_period=24 * 3600,  # the default forgets any step that takes over 30 s
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("Starting", total=None)

    @contextmanager
    def open(self) -> Iterator["Console"]:
        logging.getLogger("nemo_rl").addHandler(self)
        try:
            with self._bar:
                yield self
        finally:
            logging.getLogger("nemo_rl").removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        label, style = ("WARNING", "bold red") if record.levelno >= logging.ERROR else ("notice", "yellow")
        self.say(f"{label}: {record.getMessage()}", style)

    def say(self, text: str, style: str | None = None) -> None:
        encoding = self._console.encoding  # a character that the locale lacks must not end a run
        self._console.print(printable(text).encode(encoding, "backslashreplace").decode(encoding), style=style)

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
