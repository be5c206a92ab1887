"""A run's own checkpoints: on its disk and, if `checkpoint.save_dir` is a URL, in remote storage too."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from threading import Condition, Event, Thread

from nemo_rl.checkpoint.mirror import RemoteStore
from nemo_rl.checkpoint.store import Check, Checkpoint, CheckpointStore, DamagedCheckpoint
from nemo_rl.config.checkpoint import CheckpointConfig
from nemo_rl.errors import RunError, UserError

log = logging.getLogger("nemo_rl")

_ALL_FILES = ("",)  # as a list of prefixes, this matches every name


class Archive:
    """Keeps a run's newest checkpoints and its best one, and uploads them on a thread while the run goes on.

    Attributes:
        store: The checkpoints on the disk.
        mirror: The checkpoints in remote storage, if the run has any.
        protected: Steps whose checkpoints are never removed.
    """

    def __init__(
        self, folder: Path, options: CheckpointConfig, mirror: RemoteStore | None, on_upload: Callable[[float], None]
    ) -> None:
        self.store = CheckpointStore(folder)
        self.mirror = mirror
        self.protected: frozenset[int] = frozenset()
        self._options = options
        self._on_upload = on_upload
        self._interrupted = Event()
        # The upload thread shares the fields below, and this condition guards them.
        self._condition = Condition()
        self._best: int | None = None
        self._kept_on_disk: set[int] = set()
        self._upload_queue: set[int] = set()
        self._uploading: int | None = None

    @classmethod
    @contextmanager
    def open(cls, folder: Path, options: CheckpointConfig, on_upload: Callable[[float], None]) -> Iterator["Archive"]:
        """Yield a run's archive, and keep other runs out of its remote storage until the block ends.

        Leaving the block waits for the uploads, except after Ctrl-C. `on_upload` gets the seconds that each one took.
        """
        mirror = RemoteStore(options.url) if options.url else None
        with mirror.exclusive() if mirror else nullcontext():
            archive = cls(folder, options, mirror, on_upload)
            try:
                yield archive
            except (Exception, SystemExit):
                archive.wait_for_uploads()
                raise
            else:
                archive.wait_for_uploads()
            finally:
                archive._interrupted.set()  # stops an upload that Ctrl-C has left behind

    def holds(self, checkpoint: Checkpoint) -> bool:
        """Return whether a checkpoint is in this run's folder, and not another run's."""
        return checkpoint.folder.resolve().parent == self.store.folder.resolve()

    def __contains__(self, step: object) -> bool:
        if step in self.store.written():
            return True
        return self.mirror is not None and step in self.mirror.written()

    def steps(self) -> set[int]:
        """Return the steps that are on the disk or in remote storage."""
        steps = set(self.store.written())
        if self.mirror:
            steps.update(self.mirror.written())
        return steps

    def fetch(self, step: int) -> Path:
        """Return a step's folder on the disk, after downloading it if the disk lacks it."""
        if self.mirror and step not in self.store.written():
            self.mirror.download(step, self.store)
        return self.store.path(step)

    def newest(self, check: Check) -> Checkpoint | None:
        """Return the newest undamaged checkpoint, after downloading it if the disk lacks it."""
        local = self.store.newest(check=check)
        if not self.mirror:
            return local
        for step in reversed(self.mirror.written()):
            if local and local.step >= step:
                break
            try:
                return self.mirror.download(step, self.store)
            except DamagedCheckpoint as error:
                log.warning("%s. Skipping this checkpoint.", error)
        return local

    def add(self, step: int, best: int | None) -> None:
        """Register a newly saved checkpoint: remove those that it replaces, and queue it for upload.

        An old checkpoint that is being uploaded stays until its upload ends. One that is only queued is dropped, so
        slow storage neither holds up training nor fills the disk.
        """
        self.update_links(step, best)
        with self._condition:
            self._best = best
            self._kept_on_disk = self._steps_to_keep(self.store.written(), best)
            self.store.keep_only({*self._kept_on_disk, self._uploading})
            if not self.mirror:
                return
            wanted = {*self._upload_queue, step, best}
            self._upload_queue = self._kept_on_disk & wanted
            if self._uploading is None:
                self._uploading = self._pop_next_upload()
                Thread(target=self._upload_queued, args=[self.mirror], name="upload", daemon=True).start()

    @property
    def uploads_left(self) -> int:
        """The number of checkpoints that are being uploaded or are queued for it."""
        with self._condition:
            return len({*self._upload_queue, self._uploading} - {None})

    def wait_for_uploads(self) -> None:
        """Wait until the upload thread has nothing left to do. A failed upload is logged, not raised."""
        with self._condition:
            self._condition.wait_for(lambda: self._uploading is None)

    def finish_uploads(self, best: int | None) -> None:
        """Make sure that remote storage has the newest and the best checkpoint, and raise if an upload fails."""
        if not self.mirror:
            return
        self.wait_for_uploads()
        local = self.store.written()
        for step in reversed(local):
            if step in (local[-1], best):
                self._upload(self.mirror, step)
        self._prune_remote(self.mirror, best)

    def update_links(self, latest: int | None, best: int | None) -> None:
        """Point the links `latest` and `best` at these steps. None removes a link."""
        self.store.link("latest", latest if self._options.save_latest else None)
        self.store.link("best", best if best in self.store.written() else None)

    def _pop_next_upload(self) -> int | None:
        """Take the best step out of the queue, or else the newest. Otherwise new steps could starve the best one."""
        if not self._upload_queue or self._interrupted.is_set():
            return None
        step = self._best if self._best in self._upload_queue else max(self._upload_queue)
        self._upload_queue.remove(step)
        return step

    def _upload_queued(self, mirror: RemoteStore) -> None:
        """Upload checkpoints until the queue is empty. A failure is only logged, because the disk still has them."""
        step = self._uploading
        while step is not None:
            try:
                self._upload(mirror, step)
                self._prune_remote(mirror, self._best)
            except (RunError, UserError, OSError) as error:
                if not self._interrupted.is_set():
                    log.error(
                        "%s. The checkpoint is in %s, and the next save will try again.", error, self.store.folder
                    )
            except Exception:  # the run waits for this thread, so it must go on
                log.exception("Uploading the checkpoint of step %d failed.", step)
            with self._condition:
                if step not in self._kept_on_disk and not self._interrupted.is_set():
                    self.store.remove(step)  # `add` spared it only for this upload
                step = self._pop_next_upload()
                self._uploading = step
                self._condition.notify_all()

    def _upload(self, mirror: RemoteStore, step: int) -> None:
        """Upload a step's checkpoint, unless remote storage has it already."""
        if step in mirror.written():
            return
        start = time.monotonic()
        checkpoint = Checkpoint.open(self.store.path(step), unread=_ALL_FILES)
        mirror.upload(checkpoint, self._interrupted)
        self._on_upload(time.monotonic() - start)

    def _prune_remote(self, mirror: RemoteStore, best: int | None) -> None:
        """Remove the remote checkpoints that are no longer needed."""
        remote = mirror.written()
        if best not in remote and best in self.store.written():
            return  # the previous best must stay until the new one has been uploaded
        mirror.keep_only(self._steps_to_keep(remote, best))

    def _steps_to_keep(self, steps: list[int], best: int | None) -> set[int]:
        """Return the last `checkpoint.keep_last` of these steps, the protected steps and the best step."""
        keep_last = self._options.keep_last
        kept = set(steps[-keep_last:] if keep_last else steps)
        kept.update(self.protected)
        if best:
            kept.add(best)
        return kept
