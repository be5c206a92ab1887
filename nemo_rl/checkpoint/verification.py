"""Verifying a checkpoint's shards on the workers, so that no single machine has to read them all."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

from nemo_rl.checkpoint.store import Checkpoint, DamagedCheckpoint
from nemo_rl.distributed.worker_group import WorkerGroup

P = ParamSpec("P")
T = TypeVar("T")


class Verifier:
    """Verifies checkpoints and remembers the damaged ones.

    A checkpoint is chosen before there are workers. If they then find it damaged, the choice is made again without it.
    """

    def __init__(self) -> None:
        self._damage: dict[Path, str] = {}

    def refuse_if_damaged(self, checkpoint: Checkpoint) -> None:
        """Raise if `verify` has found this checkpoint damaged.

        As the `check` of `Checkpoint.open`, it reads no shard.
        """
        message = self._damage.get(checkpoint.folder.resolve())
        if message:
            raise DamagedCheckpoint(message)

    def verify(self, checkpoint: Checkpoint, workers: WorkerGroup | None) -> None:
        """Check the shard files, each on one rank. Without workers, this process reads them all."""
        try:
            if workers is None:
                checkpoint.verify_shards()
            elif checkpoint.unverified:
                files = [checkpoint.folder.absolute() / name for name in checkpoint.unverified]
                checkpoint.verify_shards(_checksums_on_workers(files, workers))
        except DamagedCheckpoint as error:
            self._damage[checkpoint.folder.resolve()] = str(error)
            raise


def _checksums_on_workers(files: list[Path], workers: WorkerGroup) -> dict[Path, str | OSError]:
    """Split the files among the ranks, and return each file's checksum or the error that reading it raised."""
    # Dealing the files out from the largest down gives each rank about the same number of bytes.
    by_size = sorted(files, key=lambda file: file.stat().st_size if file.exists() else 0, reverse=True)
    files_of_rank = [by_size[rank :: len(workers)] for rank in range(len(workers))]
    found: dict[Path, str | OSError] = {}
    for rank_checksums in workers.map("checksums", lambda rank: [files_of_rank[rank]]):
        found.update(rank_checksums)
    return found


class _DamagedModel(DamagedCheckpoint):
    """The workers have found damage in a checkpoint that was given as a model."""


class _ModelCheckpoints:
    """The checkpoints that one run or evaluation uses as models."""

    def __init__(self) -> None:
        self.verifier = Verifier()
        self.pending: dict[Path, Checkpoint] = {}
        self.verified: set[Path] = set()


_models: ContextVar[_ModelCheckpoints | None] = ContextVar("models", default=None)


def workers_verify_models(entry_point: Callable[P, T]) -> Callable[P, T]:
    """Decorate an entry point that starts workers, so that they verify the checkpoints that it uses as models.

    They do so before the first model loads. If a checkpoint is damaged, the entry point is called again. A run's folder
    then resolves to the previous checkpoint, and the damaged checkpoint's own path is refused.
    """

    @wraps(entry_point)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        models = _ModelCheckpoints()
        token = _models.set(models)
        try:
            while True:
                try:
                    return entry_point(*args, **kwargs)
                except _DamagedModel:
                    models.pending.clear()
        finally:
            _models.reset(token)

    return call


def check_model(checkpoint: Checkpoint) -> None:
    """Queue a model's checkpoint for `verify_models`, or verify its shards now if no workers will start."""
    models = _models.get()
    if models is None:
        checkpoint.verify_shards()
        return
    models.verifier.refuse_if_damaged(checkpoint)
    if checkpoint.folder.resolve() not in models.verified:
        models.pending[checkpoint.folder.resolve()] = checkpoint


def verify_models(workers: WorkerGroup | None) -> None:
    """Verify the checkpoints that `check_model` has queued. Each is read once, however many roles load it."""
    models = _models.get()
    if models is None:
        return
    for folder, checkpoint in list(models.pending.items()):
        try:
            models.verifier.verify(checkpoint, workers)
        except DamagedCheckpoint as error:
            raise _DamagedModel(str(error)) from error
        models.verified.add(folder)
        del models.pending[folder]
