"""Finding the tensors in which an engine differs from the trainer."""

import logging
import zlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl.models.generation.interface import Engine

log = logging.getLogger("nemo_rl")


class WeightDifferences(NamedTuple):
    """The tensors that differ, in the model's order, and the number of those that were compared."""

    names: list[str]
    num_compared: int


class WeightCheck:
    """Compares the weights that an engine holds now with those that the next sync sends.

    An engine with `weights()` is compared with the tensors that arrive. One with `weight_checksums()` keeps them in a
    layout of its own, so it is compared with what its loader makes of them. An error only leaves the result unknown.
    """

    def __init__(self, engine: Engine) -> None:
        self._read_weights: Callable[[], dict[str, Tensor]] | None = getattr(engine, "weights", None)
        self._read_checksums: Callable[[], dict[str, Hashable]] = getattr(engine, "weight_checksums", dict)
        self._dtypes: dict[str, torch.dtype] = {}
        self._held = self._checksums()
        self._sent: dict[str, Hashable] = {}

    @property
    def is_possible(self) -> bool:
        return bool(self._held)

    def note_sent(self, weights: dict[str, Tensor]) -> None:
        """Take some tensors that the engine is about to load."""
        for name, tensor in weights.items():
            if name in self._dtypes:
                self._sent[name] = _checksum(tensor.cpu().to(self._dtypes[name]))

    def finish(self) -> WeightDifferences:
        """Return the differences, once the engine has finished loading."""
        expected = self._checksums() | self._sent
        compared = [name for name in self._held if name in expected]
        return WeightDifferences([name for name in compared if self._held[name] != expected[name]], len(compared))

    def _checksums(self) -> dict[str, Hashable]:
        try:
            if not self._read_weights:
                return self._read_checksums()
            weights = self._read_weights()
            self._dtypes = {name: tensor.dtype for name, tensor in weights.items()}
            return {name: _checksum(tensor) for name, tensor in weights.items()}
        except Exception as error:  # if it reached the driver, the engines would count as lost
            log.warning("The engine's weights could not be read: %s", error)
            return {}


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
