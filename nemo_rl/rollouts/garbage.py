"""Keeping Python's garbage collector from dominating a large round of episodes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_PER_EPISODE = 10


@contextmanager
def fewer_collections(num_episodes: int) -> Iterator[None]:
    """Collect garbage less often in the block, in proportion to the episodes that are being played.

    Each episode keeps about a hundred objects alive. With the usual threshold, which is meant for small programs, the
    collector would walk through all of them again and again, and find nothing.
    """
    usual, *older = gc.get_threshold()
    if usual:  # 0 turns the collector off
        gc.set_threshold(max(usual, _OBJECTS_PER_EPISODE * num_episodes), *older)
    try:
        yield
    finally:
        gc.set_threshold(usual, *older)
