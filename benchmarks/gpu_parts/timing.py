"""Timing work on a device that runs behind the program."""

import time
from collections.abc import Callable

import torch

from gpu_parts.job import Job


def now(job: Job) -> float:
    """Return the time in seconds, once the device has done all that it was given."""
    torch.get_device_module(torch.device(job.device)).synchronize()
    return time.perf_counter()


def seconds_per_call(job: Job, function: Callable[[], object]) -> float:
    """Return the mean time of a function that has been called before."""
    repeats = 1 if job.rehearse else 5
    start = now(job)
    for _ in range(repeats):
        function()
    return (now(job) - start) / repeats
