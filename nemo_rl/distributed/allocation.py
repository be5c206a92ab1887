"""This process's share of its machine. Where Slurm does not enforce a job's limits, only its variables tell them."""

import os
import resource
from contextlib import suppress

import psutil

_OPEN_FILES = 65536  # as Ray advises


def usable_cores() -> int:
    """Cores that this process may run on, which under Slurm or taskset are fewer than the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _slurm("CPUS_ON_NODE") or cores)


def usable_memory() -> int:
    """In bytes."""
    mib = (
        _slurm("MEM_PER_NODE")
        or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE")
        or _slurm("MEM_PER_GPU") * allocated_gpus()
    )
    total = psutil.virtual_memory().total
    return min(total, mib << 20 or total)


def allocated_gpus() -> int:
    """A job that asked Slurm for none has none, even if it can see the node's."""
    return _slurm("GPUS_ON_NODE")


def raise_open_file_limit() -> None:
    """Raise it for this process and those that it starts. The usual 1,024 are too few for Ray's and NCCL's sockets."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _slurm(name: str) -> int:
    return int(os.environ.get(f"SLURM_{name}") or 0)
