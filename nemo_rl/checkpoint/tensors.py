"""Tensors on disk, as safetensors files that any number of ranks can read. Loading them executes no code."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor

from nemo_rl.errors import RunError


def save_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    """Every rank calls this, and writes its own shards."""
    with _plainly(f"cannot write {folder}"):
        dcp.save(_detached(tensors), storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))


def load_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    """Fill the tensors in place."""
    with _plainly(f"cannot read {folder}"):
        dcp.load(_detached(tensors), storage_reader=dcp.HuggingFaceStorageReader(str(folder)))


def _detached(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in tensors.items()}


@contextmanager
def _plainly(failure: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one worker has no process group
        try:
            yield
        except dcp.CheckpointException as error:  # a BaseException, which Ray would take for a crash
            causes = "; ".join(f"rank {rank}: {cause}" for rank, (cause, _) in error.failures.items())
            raise RunError(f"{failure}: {causes}") from error
