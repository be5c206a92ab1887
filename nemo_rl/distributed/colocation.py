"""Sharing GPUs between models, so that no algorithm has to offload or wake one itself."""

from typing import Protocol


class Resident(Protocol):
    """A model or a group of engines that holds device memory."""

    def release(self) -> None:
        """Free the device memory that another model can use in the meantime."""


class Colocation:
    """Tracks which model is using a set of shared devices."""

    def __init__(self) -> None:
        self._holder: Resident | None = None

    def claim(self, resident: Resident) -> None:
        """Call this before a model runs. It asks the model that ran before to free its memory."""
        if self._holder is not None and self._holder is not resident:
            self._holder.release()
        self._holder = resident
