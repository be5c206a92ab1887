"""Access to the `Instruments` in each of a run's processes, which measure and profile that process."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from nemo_rl.distributed.instruments import Instruments
from nemo_rl.distributed.worker_group import WorkerGroup

Workers = Mapping[str, WorkerGroup]  # by the role whose devices they are on


class Process(NamedTuple):
    """A remote worker's process."""

    role: str
    rank: int
    ask: Callable[..., Future[Any]]  # calls a method of its instruments


def in_the_driver(workers: Workers) -> Instruments:
    """Return the driver's instruments. In a run without Ray, they also measure its one worker."""
    slot = workers["policy"].slots[0]
    return Instruments(torch.device("cpu") if slot.remote else slot.device)


def remote(workers: Workers) -> list[Process]:
    """Return the processes of all workers that live outside the driver."""
    return [Process(role, rank, ask) for role, group in workers.items() for rank, ask in enumerate(group.instruments)]
