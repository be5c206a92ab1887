"""Encoding tensors for SGLang's `/update_weights_from_tensor`."""

import base64
import io
import pickle
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

_PIECE_BYTES = {"cpu": 16 << 20, "cuda": 128 << 20}  # on a CPU, encoding makes several copies of a piece
DEVICE_ARGUMENT = 6  # the index of the device among the arguments of torch's `rebuild_cuda_tensor`

Piece = list[tuple[str, Tensor]]


def pieces(weights: dict[str, Tensor]) -> Iterator[Piece]:
    """Yield copies of the tensors, a few at a time.

    They must be copies: pickling a view would take its whole storage, and shared GPU memory cannot be shared again.
    """
    piece: Piece = []
    size = 0
    for name, tensor in weights.items():
        if piece and size + tensor.nbytes > _PIECE_BYTES[tensor.device.type]:
            yield piece
            piece = []
            size = 0
        piece.append((name, tensor.detach().clone(memory_format=torch.contiguous_format)))
        size += tensor.nbytes
    if piece:
        yield piece


def encode(piece: Piece) -> str:
    """Pickle CPU tensors by value, and GPU tensors as CUDA IPC handles. Those tensors must outlive the request."""
    named = [(name, _Handle(tensor) if tensor.is_cuda else tensor) for name, tensor in piece]
    return _pickled(named)


def encode_adapter(tensors: dict[str, Tensor]) -> str:
    """Pickle an adapter by value, because SGLang keeps it in CPU memory."""
    return _pickled(tensors)


def _pickled(value: Any) -> str:
    # A pickled CPU tensor names `torch.storage._load_from_bytes`. Importing Megatron puts a function of its own there,
    # whose name SGLang's unpickler refuses.
    with patch.object(torch.storage, "_load_from_bytes", _load_from_bytes):
        return base64.b64encode(pickle.dumps(value)).decode()


def _load_from_bytes(data: bytes) -> Any:
    """Stands for torch's function of this name, and is pickled as that one."""
    return torch.load(io.BytesIO(data), weights_only=True)


_load_from_bytes.__module__ = "torch.storage"


class _Handle:
    """Pickles a GPU tensor as a CUDA IPC handle that SGLang can open."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild, arguments = reduce_tensor(self._tensor)
        # SGLang numbers the GPUs in its own way, and takes a UUID in place of the number.
        device = str(torch.cuda.get_device_properties(self._tensor.device).uuid)
        return rebuild, (*arguments[:DEVICE_ARGUMENT], device, *arguments[DEVICE_ARGUMENT + 1 :])
