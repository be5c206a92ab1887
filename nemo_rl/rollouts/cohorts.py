"""Episodes that a harness scores against each other, so that each waits for all the others."""

import asyncio
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import TypeVar

from nemo_rl.environments.calling import Job
from nemo_rl.environments.clock import Clock
from nemo_rl.errors import ServiceError

T = TypeVar("T")


@dataclass
class Cohort:
    """One attempt at such episodes. An episode that is scored on its own is a cohort of one."""

    number: int
    scored: asyncio.Barrier  # which each episode reaches with its score
    clocks: list[Clock] = field(default_factory=list)  # of the episodes that are being played
    has_failed: asyncio.Event = field(default_factory=asyncio.Event)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop all its episodes' clocks for the block, since the others wait for whatever one waits for."""
        with ExitStack() as stack:
            for clock in self.clocks:
                stack.enter_context(clock.paused())
            yield

    async def unless_another_fails(self, job: Job[T]) -> T:
        """Return the result of an episode's job, or give that up once another episode has failed."""
        playing = asyncio.ensure_future(job)
        failing = asyncio.ensure_future(self.has_failed.wait())
        try:
            await asyncio.wait([playing, failing], return_when=asyncio.FIRST_COMPLETED)
            if not playing.done():
                raise ServiceError("another episode of its group has failed, and they are scored together")
            return playing.result()
        finally:
            playing.cancel()
            failing.cancel()

    async def all_scored(self) -> None:
        """Wait until each episode has its score. One that failed after the others had left could not be compared."""
        await self.unless_another_fails(self.scored.wait())


class Cohorts:
    """The cohorts that are being played.

    After a failure, all of a cohort's episodes start over under a new number. Otherwise the harness would compare an
    episode with its own abandoned attempt.
    """

    def __init__(self) -> None:
        self._numbers = count()
        self._open: dict[Hashable, Cohort] = {}

    @contextmanager
    def joined(self, group: Hashable, size: int, clock: Clock) -> Iterator[Cohort]:
        """Yield the cohort of a group while one of its episodes is played."""
        if group not in self._open:
            self._open[group] = Cohort(next(self._numbers), asyncio.Barrier(size))
        cohort = self._open[group]
        cohort.clocks.append(clock)
        try:
            yield cohort
        except BaseException:
            cohort.has_failed.set()
            raise
        finally:
            cohort.clocks.remove(clock)
            is_over = cohort.has_failed.is_set() or not cohort.clocks
            if is_over and self._open.get(group) is cohort:
                del self._open[group]
