"""The cores, memory and GPUs that this process may use, and tuning its limits.

Slurm does not always enforce a job's limits, so they are also read from its environment variables.
"""

import ctypes
import os
import platform
import resource
from contextlib import suppress

import psutil

_OPEN_FILES = 65536  # as Ray advises

LARGEST_KEPT = 32 << 20  # the largest block that glibc's malloc can keep; larger ones are mapped anew each time
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def usable_cores() -> int:
    """Return the number of cores that this process may use. Under Slurm or taskset, the machine may have more."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _slurm("CPUS_ON_NODE") or cores)


def usable_memory() -> int:
    """Return the bytes of memory that this process may use."""
    mib = (
        _slurm("MEM_PER_NODE")
        or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE")
        or _slurm("MEM_PER_GPU") * allocated_gpus()
    )
    total = psutil.virtual_memory().total
    return min(total, mib << 20) if mib else total


def allocated_gpus() -> int:
    """Return the number of GPUs that Slurm gave this job on this node. It may be 0 even if the job can see some."""
    return _slurm("GPUS_ON_NODE")


def raise_open_file_limit() -> None:
    """Raise the limit on open files for this process and its children. The usual 1,024 is too low for Ray and NCCL."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def keep_freed_memory() -> None:
    """Stop glibc from returning freed pages to the kernel.

    CPU tensors come from malloc, which has no cache like CUDA's, so each micro-batch would fault its pages in again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, LARGEST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """Have glibc give the kernel its free pages. It keeps those of small blocks, which a large block cannot use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _slurm(name: str) -> int:
    return int(os.environ.get(f"SLURM_{name}") or 0)
