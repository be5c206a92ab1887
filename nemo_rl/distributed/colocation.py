"""Roles that share devices take turns on them, so that no algorithm has to call sleep or wake."""

from typing import Protocol


class Resident(Protocol):
    def release(self) -> None:
        """Hand back the device memory that another role can use meanwhile."""


class Colocation:
    def __init__(self) -> None:
        self._holder: Resident | None = None

    def claim(self, resident: Resident) -> None:
        if self._holder is not None and self._holder is not resident:
            self._holder.release()
        self._holder = resident
