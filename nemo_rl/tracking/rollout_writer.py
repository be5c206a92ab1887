"""Writing a step's rollouts to the run folder while the next step runs."""

import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self

from nemo_rl.tracking.run_folder import RunFolder

log = logging.getLogger("nemo_rl")


class RolloutWriter:
    """Writes rollouts in a background thread. Use it in a `with` block, whose end waits for the last of them.

    It holds at most one step, so a slow disk slows the run down and does not fill its memory.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, "rollouts")
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            self.finish()
        except Exception as error:
            if error_type is None:
                raise
            log.error("The last rollouts were not written: %s", error)  # the run's own error is the one to raise
        finally:
            self._thread.shutdown(wait=False)

    def write(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        """Start to write a step's rows, once the step before is written. A generator runs in the background too.

        If the step before has failed, its error is raised.
        """
        self.wait()
        previous = self._pending
        self._folder.announce_rows("rollouts", step)
        self._pending = self._thread.submit(self._folder.write_rows, "rollouts", step, rows)
        if previous:
            previous.result()

    def wait(self) -> None:
        """Wait for the write in progress. Its error is kept for `write` or `finish`, so that it prevents no save."""
        if self._pending:
            wait([self._pending])

    def finish(self) -> None:
        """Wait for the write in progress, and raise its error if it has failed."""
        self.wait()
        pending = self._pending
        self._pending = None
        if pending:
            pending.result()
