"""A run's own checkpoints: on its disk and, if `checkpoint.save_dir` is a URL, there too."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from nemo_rl.checkpoint.mirror import Mirror
from nemo_rl.checkpoint.store import Checkpoint, CheckpointStore, DamagedCheckpoint
from nemo_rl.config.run import RunConfig
from nemo_rl.errors import RunError

log = logging.getLogger("nemo_rl")


class Archive:
    def __init__(self, config: RunConfig, mirror: Mirror | None) -> None:
        self.store, self.mirror, self._options = CheckpointStore(config.save_dir), mirror, config.checkpoint

    @classmethod
    @contextmanager
    def open(cls, config: RunConfig) -> Iterator["Archive"]:
        mirror = Mirror(url) if (url := config.checkpoint.url) else None
        with mirror.exclusive() if mirror else nullcontext():
            yield cls(config, mirror)

    def holds(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.folder.resolve().parent == self.store.folder.resolve()

    def __contains__(self, step: object) -> bool:
        return step in self.store.written() or bool(self.mirror and step in self.mirror.written())

    def fetch(self, step: int) -> Path:
        """A step's folder on the disk."""
        if self.mirror and step not in self.store.written():
            self.mirror.download(step, self.store)
        return self.store.path(step)

    def newest(self) -> Checkpoint | None:
        local = self.store.newest()
        for step in reversed(self.mirror.written()) if self.mirror else ():
            if self.mirror and not (local and local.step >= step):
                try:
                    return self.mirror.download(step, self.store)
                except DamagedCheckpoint as error:
                    log.warning("%s. It is passed over.", error)
        return local

    def add(self, step: int, best: int | None) -> None:
        """Now that it is whole, older ones can go. Remote storage that fails costs nothing while the disk holds it."""
        self.point_at(step, best)
        self.store.keep_only(self._kept(self.store.written(), best))
        try:
            self.copy(best)
        except RunError as error:
            log.error("%s. It is in %s, and the next save tries again.", error, self.store.folder)

    def copy(self, best: int | None) -> None:
        """Give remote storage the newest and the best, where it lacks them."""
        if self.mirror:
            local = self.store.written()
            wanted = {step for step in local if step in (local[-1], best)}
            for step in sorted(wanted - set(self.mirror.written()), reverse=True):
                self.mirror.upload(Checkpoint.open(self.store.path(step), unread=("",)))  # every name starts with ""
            self.mirror.keep_only(self._kept(self.mirror.written(), best))

    def point_at(self, latest: int | None, best: int | None) -> None:
        self.store.link("latest", latest if self._options.save_latest else None)
        self.store.link("best", best if best in self.store.written() else None)

    def _kept(self, steps: list[int], best: int | None) -> set[int]:
        return {*steps[-(self._options.keep_last or len(steps)) :], *filter(None, [best])}
