"""A run's own checkpoints: on its disk and, if `checkpoint.save_dir` is a URL, there too."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from threading import Condition, Event, Thread

from nemo_rl.checkpoint.mirror import Mirror
from nemo_rl.checkpoint.store import Check, Checkpoint, CheckpointStore, DamagedCheckpoint
from nemo_rl.config.checkpoint import CheckpointConfig
from nemo_rl.errors import RunError, UserError

log = logging.getLogger("nemo_rl")


class Archive:
    """Keeps the newest checkpoints and the best. A thread uploads them, one at a time, while the run goes on."""

    def __init__(
        self, folder: Path, options: CheckpointConfig, mirror: Mirror | None, on_upload: Callable[[float], None]
    ) -> None:
        self.store = CheckpointStore(folder)
        self.mirror = mirror
        self._options = options
        self._on_upload = on_upload
        self.protected: frozenset[int] = frozenset()  # steps that are never removed
        self._interrupted = Event()
        self._changed = Condition()  # guards what follows
        self._best: int | None = None
        self._keeping: set[int] = set()  # on the disk
        self._waiting: set[int] = set()  # for their upload
        self._uploading: int | None = None

    @classmethod
    @contextmanager
    def open(cls, folder: Path, options: CheckpointConfig, on_upload: Callable[[float], None]) -> Iterator["Archive"]:
        """Only Ctrl-C leaves the block before the uploads have ended. `on_upload` gets the seconds that each took."""
        mirror = Mirror(url) if (url := options.url) else None
        with mirror.exclusive() if mirror else nullcontext():
            archive = cls(folder, options, mirror, on_upload)
            with archive._waiting_at_the_end():
                yield archive

    def holds(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.folder.resolve().parent == self.store.folder.resolve()

    def __contains__(self, step: object) -> bool:
        return step in self.store.written() or bool(self.mirror and step in self.mirror.written())

    def steps(self) -> set[int]:
        """Return the steps that are on the disk or in remote storage."""
        return {*self.store.written(), *(self.mirror.written() if self.mirror else ())}

    def fetch(self, step: int) -> Path:
        """Return a step's folder on the disk, after downloading it if the disk lacks it."""
        if self.mirror and step not in self.store.written():
            self.mirror.download(step, self.store)
        return self.store.path(step)

    def newest(self, check: Check) -> Checkpoint | None:
        """Return the newest whole checkpoint, after downloading it if the disk lacks it."""
        local = self.store.newest(check=check)
        if not self.mirror:
            return local
        for step in reversed(self.mirror.written()):
            if not local or local.step < step:
                try:
                    return self.mirror.download(step, self.store)
                except DamagedCheckpoint as error:
                    log.warning("%s. It is passed over.", error)
        return local

    def add(self, step: int, best: int | None) -> None:
        """Take in a checkpoint that is now whole: remove older ones, and start its upload.

        An older one that is being uploaded stays until that has ended. One that still waits for its turn does not,
        so slow storage neither holds up training nor fills the disk.
        """
        self.point_at(step, best)
        with self._changed:
            self._best = best
            self._keeping = self._kept(self.store.written(), best)
            self.store.keep_only({*self._keeping, self._uploading})
            if self.mirror:
                self._waiting = {each for each in self._keeping if each in self._waiting or each in (step, best)}
                if self._uploading is None:
                    self._uploading = self._next_upload()
                    Thread(target=self._upload_waiting, args=[self.mirror], name="upload", daemon=True).start()

    @property
    def uploads_left(self) -> int:
        """The checkpoints that are being uploaded or wait for it."""
        with self._changed:
            return len({*self._waiting, self._uploading} - {None})

    def wait_for_uploads(self) -> None:
        """Wait until the thread has nothing left to upload. It logs its failures."""
        with self._changed:
            self._changed.wait_for(lambda: self._uploading is None)

    def finish_uploads(self, best: int | None) -> None:
        """See to it that remote storage has the newest and the best, or raise why it cannot."""
        if not self.mirror:
            return
        self.wait_for_uploads()
        local = self.store.written()
        for step in reversed(local):
            if step in (local[-1], best):
                self._upload(self.mirror, step)
        self._prune_remote(self.mirror, best)

    def point_at(self, latest: int | None, best: int | None) -> None:
        self.store.link("latest", latest if self._options.save_latest else None)
        self.store.link("best", best if best in self.store.written() else None)

    @contextmanager
    def _waiting_at_the_end(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit):
            self.wait_for_uploads()
            raise
        else:
            self.wait_for_uploads()
        finally:
            self._interrupted.set()  # for an upload that Ctrl-C has left behind

    def _next_upload(self) -> int | None:
        """Take a step out of the queue. The best goes first, or a steady supply of newer ones would starve it."""
        if not self._waiting or self._interrupted.is_set():
            return None
        step = max(self._waiting, key=lambda each: (each == self._best, each))
        self._waiting.remove(step)
        return step

    def _upload_waiting(self, mirror: Mirror) -> None:
        """Empty the queue. Remote storage that fails costs nothing while the disk holds the checkpoint."""
        step = self._uploading
        while step is not None:
            try:
                self._upload(mirror, step)
                self._prune_remote(mirror, self._best)
            except (RunError, UserError, OSError) as error:
                if not self._interrupted.is_set():
                    log.error("%s. It is in %s, and the next save tries again.", error, self.store.folder)
            except Exception:  # the run waits for this thread, so it must go on
                log.exception("The upload of step %d has failed.", step)
            with self._changed:
                if step not in self._keeping and not self._interrupted.is_set():
                    self.store.remove(step)
                step = self._uploading = self._next_upload()
                self._changed.notify_all()

    def _upload(self, mirror: Mirror, step: int) -> None:
        if step not in mirror.written():
            began = time.monotonic()
            checkpoint = Checkpoint.open(self.store.path(step), unread=("",))  # every name starts with ""
            mirror.upload(checkpoint, self._interrupted)
            self._on_upload(time.monotonic() - began)

    def _prune_remote(self, mirror: Mirror, best: int | None) -> None:
        remote = mirror.written()
        if best in remote or best not in self.store.written():  # until the new best is there, the old one stays
            mirror.keep_only(self._kept(remote, best))

    def _kept(self, steps: list[int], best: int | None) -> set[int]:
        newest = steps[-self._options.keep_last :] if self._options.keep_last else steps
        return {*newest, *self.protected, *filter(None, [best])}
