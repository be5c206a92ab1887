"""A run's own checkpoints: on its disk and, if `checkpoint.save_dir` is a URL, there too."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from nemo_rl.checkpoint.mirror import Mirror
from nemo_rl.checkpoint.store import Checkpoint, CheckpointStore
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

    def written(self) -> set[int]:
        return {*self.store.written(), *(self.mirror.written() if self.mirror else ())}

    def newest(self) -> Checkpoint | None:
        local = self.store.newest()
        return self.mirror.restore(self.store, local) if self.mirror else local

    def add(self, checkpoint: Checkpoint, best: int | None) -> None:
        """Now that it is whole, older ones can go. Remote storage that fails costs nothing while the disk holds it."""
        self.point_at(checkpoint.step, best)
        self.store.keep_only(self._kept(self.store.written(), best))
        try:
            if self.mirror:
                self.mirror.upload(checkpoint)
                self.mirror.keep_only(self._kept(self.mirror.written(), best))
        except RunError as error:
            log.error("%s. It is in %s, and the next save tries again.", error, checkpoint.folder)

    def require_copy(self, checkpoint: Checkpoint) -> None:
        """Before a run ends, and its disk perhaps with it."""
        if self.mirror and self.holds(checkpoint) and checkpoint.step not in self.mirror.written():
            self.mirror.upload(checkpoint)

    def point_at(self, latest: int | None, best: int | None) -> None:
        self.store.link("latest", latest if self._options.save_latest else None)
        self.store.link("best", best if best in self.store.written() else None)

    def _kept(self, steps: list[int], best: int | None) -> set[int]:
        return {*steps[-(self._options.keep_last or len(steps)) :], *filter(None, [best])}
