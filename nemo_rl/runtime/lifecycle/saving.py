"""Writing a run's checkpoints and periodic exports, in the background if that is asked for."""

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event
from typing import Any

from nemo_rl.checkpoint.archive import Archive
from nemo_rl.checkpoint.files import Checksums
from nemo_rl.checkpoint.store import Checkpoint
from nemo_rl.errors import RunError, UserError
from nemo_rl.models.export import export
from nemo_rl.models.policy.policy import Policy
from nemo_rl.runtime.lifecycle.settings import RunSettings
from nemo_rl.runtime.lifecycle.timings import Timings

_POLL_SECONDS = 0.2


class Saver:
    """Saves one checkpoint at a time.

    The workers write their shards, and a thread here completes the checkpoint once they all have.
    """

    def __init__(self, settings: RunSettings, archive: Archive, timings: Timings) -> None:
        self._settings = settings
        self._options = settings.checkpoint
        self._archive = archive
        self.latest: Checkpoint | None = None
        self._timings = timings
        self._began_at = time.monotonic()
        self._pending: Future[None] | None = None
        self._pending_step = 0
        self._abandoned = Event()

    @property
    def is_saving(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def has_saved(self, step: int) -> bool:
        """Whether this step is saved, or is being saved in the background."""
        return bool(self.latest and self.latest.step == step) or bool(self._pending and self._pending_step == step)

    def is_due(self, step: int) -> bool:
        """Whether the options ask for a save at this step. A failed background save is reported here."""
        if self._pending and self._pending.done():
            self.finish()
        options = self._options
        if options.save_minutes and time.monotonic() - self._began_at >= 60 * options.save_minutes:
            return True
        return any(step % period == 0 for period in (options.save_freq, options.export_freq) if period)

    def save(
        self, step: int, state: dict[str, Any], models: Mapping[str, Policy], write_rest: Callable[[Path], None]
    ) -> None:
        """Save the models and `state` as this step's checkpoint. `write_rest` adds other files to its folder."""
        self.finish()
        options = self._options
        self._began_at = time.monotonic()
        self._pending_step = step
        with ExitStack() as stack:
            folder = stack.enter_context(self._archive.store.staging(step))
            try:
                write_rest(folder)
            except Exception as error:  # tokenizers and safetensors report a full disk in classes of their own
                raise OSError(str(error)) from error
            (folder / "config.yaml").write_text(self._settings.yaml, encoding="utf-8")
            for role, model in models.items():
                model.save(folder / role, optimizer=options.save_optimizer, background=options.save_in_background)
            thread = ThreadPoolExecutor(1, "save")
            self._pending = thread.submit(self._complete, stack.pop_all(), folder, step, state, models)
            thread.shutdown(wait=False)
        if not options.save_in_background:
            self.finish()
            self._began_at = time.monotonic()

    def finish(self) -> None:
        """Wait for the save in progress."""
        if self._pending:
            self._pending.result()
            self._pending = None

    @contextmanager
    def while_workers_live(self) -> Iterator[None]:
        """Let a background save wait for the workers only within this block."""
        self._abandoned.clear()
        try:
            yield
        finally:
            self._abandoned.set()

    def settle(self) -> None:
        """End the save in progress once the workers have gone.

        It is completed if they had finished, or else dropped.
        """
        wait([self._pending] if self._pending else [])
        self._pending = None

    def export_if_due(self, checkpoint: Checkpoint) -> None:
        """Export a checkpoint for transformers, if its step is a multiple of `checkpoint.export_freq`."""
        period = self._options.export_freq
        folder = self._settings.export_dir / f"step_{checkpoint.step}"
        if period and checkpoint.step % period == 0 and not folder.exists():
            try:
                export(checkpoint.folder, folder)
            except UserError as error:
                raise RunError(f"step {checkpoint.step} is saved, but was not exported: {error}") from error

    def _complete(
        self, staging: ExitStack, folder: Path, step: int, state: dict[str, Any], models: Mapping[str, Policy]
    ) -> None:
        """Wait for the shards, and then commit, archive and export the checkpoint. This runs in the save's thread."""
        with staging:
            checksums = {
                path: checksum for model in models.values() for path, checksum in self._wait_for_shards(model).items()
            }
            self.latest = self._archive.store.commit(folder, step, state, checksums)
        self._timings.record("save", time.monotonic() - self._began_at)  # it counts even if the export is cut off
        self._archive.add(step, state["best"].get("step"))
        self.export_if_due(self.latest)
        self._timings.record("save", time.monotonic() - self._began_at)

    def _wait_for_shards(self, model: Policy) -> Checksums:
        """Wait until a model's workers have written their files, and return the checksums."""
        while not self._abandoned.is_set():
            if (checksums := model.saved()) is not None:
                return checksums
            self._abandoned.wait(_POLL_SECONDS)
        raise CancelledError
