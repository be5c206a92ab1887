"""The progress bar of a run, in a terminal or in a notebook."""

import html
import time
from datetime import timedelta
from typing import Any, Self

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

_REFRESHES_PER_SECOND = 2


def in_a_notebook() -> bool:
    """Return whether this process is the kernel of a notebook, such as Jupyter's or Colab's."""
    return rich.console.Console().is_jupyter


class ProgressBar:
    """A bar at the bottom of the terminal, which is shown inside a `with` block. A hidden bar only counts."""

    def __init__(self, console: rich.console.Console, *, hidden: bool) -> None:
        self._progress = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            speed_estimate_period=24 * 3600,  # the default forgets any step that takes over 30 s
            refresh_per_second=_REFRESHES_PER_SECOND,
            disable=hidden,
        )
        self._task = self._progress.add_task("Starting", total=None)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._progress.stop()

    def reset(self, description: str, completed: int, total: int) -> None:
        """Start to count another piece of work."""
        self._progress.reset(self._task, description=description, completed=completed, total=total)

    def update(self, completed: int) -> None:
        self._progress.update(self._task, completed=completed)


class NotebookProgressBar(ProgressBar):
    """A bar that is one output of a notebook's cell, and is updated in place.

    It is plain HTML, because rich's own bar needs ipywidgets in a notebook. rich still estimates the time left.
    """

    def __init__(self, console: rich.console.Console) -> None:
        super().__init__(console, hidden=True)
        self._display: Any = None  # IPython's handle on the output
        self._cell: int | None = None  # the execution count of the cell that has that output
        self._drawn_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._display is not None:
            self._display.update(self._render(is_running=False), raw=True)

    def reset(self, description: str, completed: int, total: int) -> None:
        super().reset(description, completed, total)
        self._draw()

    def update(self, completed: int) -> None:
        super().update(completed)
        # Jupyter drops the output of a kernel that sends too many messages a second.
        is_due = time.monotonic() - self._drawn_at >= 1 / _REFRESHES_PER_SECOND
        if is_due or self._progress.finished:
            self._draw()

    def _draw(self) -> None:
        from IPython import get_ipython  # only a notebook is sure to have IPython
        from IPython.display import display

        shell: Any = get_ipython()
        content = self._render(is_running=True)
        if shell.execution_count == self._cell:
            self._display.update(content, raw=True)
        else:  # a run can span cells, and the user is looking at the one that is running
            self._display = display(content, raw=True, display_id=True)
            self._cell = shell.execution_count
        self._drawn_at = time.monotonic()

    def _render(self, *, is_running: bool) -> dict[str, str]:
        """Return the bar by MIME type. The plain text is for front ends that show no HTML."""
        (task,) = self._progress.tasks
        status = f"{task.completed}/{task.total}"
        if is_running and task.time_remaining:
            status += f", {timedelta(seconds=task.time_remaining)} left"
        bar = f'<progress value="{task.completed}" max="{task.total}" style="width: 20em"></progress>'
        return {
            "text/plain": f"{task.description} {status}",
            "text/html": f"{html.escape(task.description)} {bar} {status}",
        }
