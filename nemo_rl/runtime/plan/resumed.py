"""The checkpoint that a run will resume from, for the choices in planning that must stay as they were."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

EXPERTS_KEY = "whether LoRA reaches experts"  # in a run's description


class Resumed(NamedTuple):
    checkpoint: Path
    description: dict[str, Any]


_resumed: list[Resumed] = []


@contextmanager
def resuming(checkpoint: Path, description: dict[str, Any]) -> Iterator[None]:
    """Within the block, `resumed` returns this checkpoint."""
    _resumed.append(Resumed(checkpoint, description))
    try:
        yield
    finally:
        _resumed.pop()


def resumed() -> Resumed | None:
    """Return the checkpoint that the run being planned resumes from, or None if it starts afresh."""
    return _resumed[-1] if _resumed else None


def lora_reaches_experts() -> bool:
    """Return whether LoRA's targets can be stacked experts. They cannot if the run began when those had no adapter."""
    earlier = resumed()
    return earlier is None or earlier.description.get(EXPERTS_KEY) == str(True)
