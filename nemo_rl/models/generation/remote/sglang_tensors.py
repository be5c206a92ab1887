"""Tensors in the form that SGLang's `/update_weights_from_tensor` reads."""

import base64
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

_PIECE_BYTES = {"cpu": 16 << 20, "cuda": 128 << 20}  # on a CPU, encoding makes several copies of a piece
DEVICE_ARGUMENT = 6  # of torch's `rebuild_cuda_tensor`

Piece = list[tuple[str, Tensor]]


def pieces(weights: dict[str, Tensor]) -> Iterator[Piece]:
    """Copies, a few at a time: a view would take all its storage along, and shared GPU memory is not shared again."""
    piece: Piece = []
    size = 0
    for name, tensor in weights.items():
        if piece and size + tensor.nbytes > _PIECE_BYTES[tensor.device.type]:
            yield piece
            piece, size = [], 0
        piece.append((name, tensor.detach().clone(memory_format=torch.contiguous_format)))
        size += tensor.nbytes
    if piece:
        yield piece


def encode(piece: Piece) -> str:
    """The values of tensors on a CPU. Those on a GPU go as CUDA IPC handles, and must outlive the call."""
    named = [(name, _Handle(tensor) if tensor.is_cuda else tensor) for name, tensor in piece]
    return base64.b64encode(pickle.dumps(named)).decode()


def encode_adapter(tensors: dict[str, Tensor]) -> str:
    """An adapter goes by value, as SGLang keeps it in the CPU's memory."""
    return base64.b64encode(pickle.dumps(tensors)).decode()


class _Handle:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild, arguments = reduce_tensor(self._tensor)
        # SGLang numbers the GPUs in its own way, and takes a UUID in place of the number.
        device = str(torch.cuda.get_device_properties(self._tensor.device).uuid)
        return rebuild, (*arguments[:DEVICE_ARGUMENT], device, *arguments[DEVICE_ARGUMENT + 1 :])
